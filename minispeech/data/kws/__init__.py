"""The keyword spotter's data, in the order that train_kws.py uses it: recordings, alignment, batches, thresholds."""
