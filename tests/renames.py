"""The names of upstream's weights, for loading its test vectors into our models."""

import re

import torch

from minispeech.upstream import cpc_name

RENAMES = {  # upstream's keys to ours, by patterns applied in order
    "cpc": [(".+", lambda m: cpc_name(m[0]))],
    "dcnet": [],
    "dfsmn": [
        (r"^featmap\.", "input."),
        (r"^mem_(\d+)\.", r"units.\1."),
        (r"\.linear\.", "."),
        (r"fsmn\.conv_left\.weight", "taps"),
    ],
    "diffnet": [
        ("^input_projection", "input"),
        ("^mlp", "step"),
        ("^residual_layers", "layers"),
        ("dilated_conv", "conv"),
        ("diffusion_projection", "step"),
        ("conditioner_projection", "condition"),
        ("output_projection", "out"),
        ("skip_projection", "skip"),
    ],
    "tacotron": [
        ("^spk_embed", "speakers"),
        (r"^encoder\.embed", "symbols"),
        (r"^encoder\.", ""),
        (r"^blstm\.(.*)_reverse", r"back.\1"),
        ("^blstm", "onward"),
        (r"^postnet\.postnet", "postnet"),
        (r"^(convs|postnet)\.(\d+)", lambda m: f"{m[1]}.{int(m[2]) // 4}.{'norm' if int(m[2]) % 4 else 'conv'}"),
        (r"^decoder\.prenet\.prenet\.(\d)", lambda m: f"prenet.layers.{int(m[1]) // 2}"),
        (r"attention\.mlp_enc", "key"),
        (r"attention\.mlp_dec", "query"),
        (r"attention\.mlp_att", "location"),
        (r"attention\.loc_conv", "location_conv"),
        (r"attention\.w\.", "energy."),
        (r"lstm\.0\.cell", "first"),
        (r"lstm\.1\.cell", "second"),
        (r"^decoder\.feat_out", "to_frames"),
        (r"^decoder\.prob_out", "to_stop"),
    ],
}


def translate(model, weights):
    """An upstream state dict under our names."""
    ours = {}
    for key, tensor in weights.items():
        name = key
        for pattern, replacement in RENAMES[model]:
            name = re.sub(pattern, replacement, name)
        if "conv_left" in key:  # we keep a unit's past and future taps in one tensor
            tensor = torch.cat([tensor, weights.get(key.replace("left", "right"), tensor[:, :, :0])], 2)[..., 0]
        if "conv_right" not in key:
            ours[name] = tensor
    return ours
