#!/bin/sh
# Train one paper's own method, at its sizes, for minutes on a GPU: sh benchmarks/papers.sh METHOD DATA RUN [FLAG ...]
#
# DATA holds the corpora of docs/results.md. The papers train for days, so the schedules here are shorter, and the rates
# and batches suit that. Both voices' models learn the 16 kHz mels, so that the shipped vocoder speaks for them.
set -eu
method=$1 data=$2 run=$3
shift 3

case $method in
cpc)
    set -- train_cpc.py --data "$data/librispeech/train" --minutes 10 --validate-every 2000 "$@" ;;
dcnet)
    set -- train_dcnet.py --data "$data/librispeech/train" "$data/voices/train" --minutes 10 --validate-every 1000 \
        --optimizer adam --lr 0.001 --decay cosine --warmup-steps 100 --batch-size 32 --seconds 1.6 --workers 3 "$@" ;;
tacotron)
    set -- train_tts.py --model tacotron --data "$data/arctic/train" --language en-us --features 16k --minutes 18 \
        --validate-every 300 --lr 0.001 --decay cosine --warmup-steps 50 "$@" ;;
diffspeech)
    set -- train_tts.py --model diffspeech --data "$data/arctic/train" --language en-us --features 16k --minutes 18 \
        --validate-every 1000 --batch-frames 12000 --decay cosine --warmup-steps 300 --diffusion-share 0.75 "$@" ;;
dfsmn)
    set -- train_kws.py --data "$data/wake/train" --keywords computer "smart mirror" --noise "$data/noise/train" \
        --negatives "$data/librispeech/train" "$data/commands/train" --minutes 10 --lr 0.001 --decay cosine \
        --batch-size 32 --workers 5 "$@" ;;
*)
    echo "$method: choose cpc, dcnet, tacotron, diffspeech or dfsmn" >&2
    exit 2 ;;
esac
exec python "$@" --preset paper --out "$run"
