import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
TASKS = sorted(path.stem.removeprefix("train_") for path in HERE.glob("train_*.py"))
EXTRAS = {"plots": ["matplotlib>=3.7"], "tensorboard": ["tensorboard"], "onnx": ["onnx", "onnxscript", "onnxruntime"]}
EXTRAS["text"] = ["phonemizer>=3.6", "espeakng-loader"]  # both bring GPL code, so they stay optional
ORACLES = ["scipy", "librosa", "pyroomacoustics", "wyoming", "piper-tts", "pyannote.metrics"]  # for the tests
CHECKS = ["pytest", "pytest-xdist", "ruff", "mypy", "types-tqdm", *ORACLES]

setup(
    name="minispeech",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "minispeech/__init__.py").read_text("utf-8"))[0],
    description="Train a wake word, a voice, a separator, a voice converter or speech units from a folder of audio",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    packages=find_packages(include=["minispeech*"]),
    package_data={"minispeech": ["py.typed", "weights/*"]},
    py_modules=[f"train_{task}" for task in TASKS],
    install_requires=["torch>=2.6", "numpy>=1.24", "tqdm", "soundfile>=0.13"],
    extras_require=EXTRAS | {"test": CHECKS + [package for extra in EXTRAS.values() for package in extra]},
    entry_points={
        "console_scripts": [
            "minispeech = minispeech.__main__:main",
            *(f"minispeech-train-{task.replace('_', '-')} = train_{task}:main" for task in TASKS),
        ]
    },
)
