#!/bin/sh
# Train one paper's own method for half an hour on a CPU core: sh benchmarks/papers.sh METHOD DATA RUN [FLAG ...]
#
# DATA holds the corpora of docs/results.md. The papers train for days on a GPU, so the networks here are narrower, and
# the rates, batches and moving averages suit so short a run. Both voices' models learn the shipped vocoder's mels.
set -eu
method=$1 data=$2 run=$3
shift 3
short="--decay cosine --warmup-steps 100"
voices="--language en-us --features 16k --batch-frames 1800 --optimizer soap --beta2 0.98 --lr 0.002 --validate-every 500"

case $method in
cpc)
    set -- train_cpc.py --data "$data/librispeech/train" $short --lr 0.001 --batch-speakers 2 \
        --validate-every 2000 --set channels=256 c_dim=128 decay=0.99 "$@" ;;
dcnet)
    set -- train_dcnet.py --data "$data/librispeech/train" "$data/voices/train" $short --optimizer adam --lr 0.002 \
        --validate-every 500 --batch-size 8 --seconds 0.84 --set hidden=200 dropout=0 "$@" ;;
tacotron)
    set -- train_tts.py --model tacotron --data "$data/arctic/train" $short $voices --set r=3 embedding_width=192 \
        encoder_width=192 speaker_width=16 prenet_width=128 decoder_width=256 attention_width=64 postnet_width=128 \
        postnet_layers=3 dropout=0.3 "$@" ;;
diffspeech)
    set -- train_tts.py --model diffspeech --data "$data/arctic/train" $short $voices --diffusion-lr 0.002 \
        --set width=128 hidden_width=192 encoder_layers=3 decoder_layers=2 predictor_width=64 predictor_dropout=0.1 \
        denoiser_width=128 denoiser_layers=5 "$@" ;;
dfsmn)
    set -- train_kws.py --data "$data/wake/train" --keywords computer "smart mirror" --noise "$data/noise/train" \
        --negatives "$data/librispeech/train" "$data/commands/train" --decay cosine --lr 0.002 "$@" ;;
*)
    echo "$method: choose cpc, dcnet, tacotron, diffspeech or dfsmn" >&2
    exit 2 ;;
esac
script=$1
shift
exec python "$script" --preset paper --minutes 30 --out "$run" "$@"
