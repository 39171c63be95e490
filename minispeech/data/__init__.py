"""From a folder of audio to batches: corpus layouts, the cache, text, mixtures, rooms and scenes."""
