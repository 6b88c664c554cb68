"""A model's files, in a folder or on the Hub. Needs no torch, so a wrong name is reported at once."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deburr.errors import InputError
from deburr.files import checksums
from deburr.imports import with_local_imports

# The same weights in other formats, which are not worth downloading.
_OTHER_WEIGHTS = (
    *("*.bin", "*.bin.index.json", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.h5", "*.h5.index.json", "*.msgpack"),
    *("*.msgpack.index.json", "*.gguf", "*.onnx", "*.onnx_data", "*.tflite", "*.ot", "consolidated*.safetensors*"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "runs/*", "checkpoint-*/*"),
)
_LONGEST_WAIT = 2_000_000  # seconds: the HTTP client overflows on a timeout of 2**31 milliseconds
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LOADING_FILES = (
    *("config.json", "generation_config.json", "quantize_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("tokenizer.model", "tokenizer.model.v[0-9]*", "spiece.model", "sentencepiece*.model", "tiktoken.model"),
    *("*.tiktoken", "vocab.json", "vocab.txt", "merges.txt", "emoji.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_CLASS = re.compile(r'"(\w+)\.\w+"')  # as `auto_map` names one
_LICENCE = re.compile(
    r"(?i)((model|code|weights|community|acceptable|third[-_ ]party)[-_ ])?"
    r"(licen[cs]es?|notices?|copying|copyright|us(ag)?e[-_ ]policy|terms[-_ ]of[-_ ]use)"
    r"([-_ ](model|code|agreement|apache|mit|[0-9.]+))*(\.(txt|md|rst|pdf|html))?"
)


@dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path
    revision: str | None  # the Hub commit; None for a folder

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> ModelSource:
        path = Path(name).expanduser()
        if path.is_dir():
            source = cls(name, path.resolve(), None)
        elif path.exists():
            raise InputError(f"model {name} is a file. {_advice([name])}")
        elif name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"model folder {name} does not exist")
        else:
            folder = _download(name, revision)
            source = cls(name, folder, folder.name)
        source.weight_files()
        source.read_json("config.json")
        return source

    @property
    def public_name(self) -> str:
        """A name that holds no local path."""
        return self.name if self.revision else self.folder.name

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"model {self.name}: cannot read {name}: {error}") from error

    def weight_files(self) -> list[Path]:
        if (self.folder / _SINGLE).exists():
            return [self.folder / _SINGLE]
        if not (self.folder / _INDEX).exists():
            advice = _advice([path.name for path in self.folder.iterdir()])
            raise InputError(f"model {self.name} has no {_SINGLE}. {advice}")
        files = [self.folder / name for name in sorted(set(self.read_json(_INDEX)["weight_map"].values()))]
        for file in files:
            if file.parent != self.folder or not file.is_file():
                raise InputError(f"model {self.name}: its index names {file.name}, which is not in its folder")
        return files

    def loading_files(self) -> list[str]:
        """What `transformers` reads beside the weights, by names relative to the folder."""
        patterns = _LOADING_FILES if (self.folder / _SINGLE).exists() else (*_LOADING_FILES, _INDEX)
        files = [path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()]
        settings = [self.read_json(path.name) for path in files if path.name.endswith("config.json")]
        for module in set(
            _CLASS.findall(json.dumps([one.get("auto_map") for one in settings if isinstance(one, dict)]))
        ):
            code = self.folder / f"{module}.py"
            files += with_local_imports(code, self.folder) if code.is_file() else []
        return sorted({path.relative_to(self.folder).as_posix() for path in files})

    def licence_files(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir() if path.is_file() and _LICENCE.fullmatch(path.name))

    def weights_digest(self) -> str:
        """The same for the same weights, wherever they lie."""
        blobs = [file.resolve() for file in self.weight_files()]
        # The Hub cache names large files by their SHA-256.
        named = self.revision and all(blob.parent.name == "blobs" and len(blob.name) == 64 for blob in blobs)
        return hashlib.sha256(
            "".join([blob.name for blob in blobs] if named else checksums(blobs)).encode()
        ).hexdigest()


def _advice(files: list[str]) -> str:
    if any(name.endswith(".gguf") for name in files):
        return "GGUF cannot be edited: use the safetensors model it was made from, and convert the export to GGUF."
    if "adapter_config.json" in files:
        return "It is an adapter: merge it into its base model first."
    if any(name.endswith((".bin", ".pt", ".pth")) for name in files):
        return "deburr loads no pickles: convert its weights to safetensors first."
    return "Give a Hub id, or a folder with config.json and safetensors weights."


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import constants, errors, list_repo_files, snapshot_download

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    try:
        folder = Path(snapshot_download(name, revision=revision, ignore_patterns=list(_OTHER_WEIGHTS)))
        if not any(folder.glob("*.safetensors")):
            raise InputError(f"model {name} has no {_SINGLE}. {_advice(list_repo_files(name, revision=revision))}")
    except errors.IncompleteSnapshotError as error:  # offline, with only the files that `from_pretrained` needs
        folder = Path(error.snapshot_path)
    except errors.GatedRepoError as error:
        raise InputError(
            f"model {name} is gated: accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"model {name} has no revision {revision}") from error
    except (
        errors.HfHubHTTPError,
        errors.HFValidationError,
        errors.EntryNotFoundError,
        errors.OfflineModeIsEnabled,
    ) as error:
        raise InputError(
            f"model {name} is not a folder, and was not found on the Hugging Face Hub. Check the name and the "
            "network; a private model needs `hf auth login`."
        ) from error
    return folder
