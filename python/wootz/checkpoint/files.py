"""A checkpoint's files, in a folder or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

Source = str | os.PathLike[str]  # A folder, or a name on the hub.


class CheckpointError(ValueError):
    """A checkpoint is damaged, or is of a kind that Wootz cannot run."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class Repository:
    """The hub's files are downloaded as they are asked for, so a config can be refused before any weight comes.

    `first` is a file that it must have. All the others come from the same commit.
    """

    def __init__(self, source: Source, revision: str | None = None, first: str = "config.json") -> None:
        self.name, self.folder = str(source), Path(source).expanduser()
        self._is_remote = not self.folder.is_dir()
        if not self._is_remote:
            if revision is not None:
                raise ValueError(f"revision is {revision!r}, expected none for the folder {source}")
        elif self.folder.exists() or self.folder.is_absolute() or self.name.startswith((".", "~")):
            raise CheckpointError(f"{source} is not a folder")
        else:
            self.folder = self._download(first, revision).parent

    def _download(self, file: str, revision: str | None) -> Path:
        login = "log in with `hf auth login`, or set HF_TOKEN"
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=revision))
        except GatedRepoError as error:
            raise CheckpointError(f"{self.name} is gated: ask for access on its page, and {login}") from error
        except RepositoryNotFoundError as error:
            raise CheckpointError(f"{self.name} is not a folder, nor on the hub. If it is private, {login}") from error
        except RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {revision!r}") from error
        except Exception as error:  # The hub's client raises the errors of whichever HTTP library it uses.
            reason = f"the hub did not serve its {file}: {one_line(error.__cause__ or error)}"
            raise CheckpointError(f"{self.name} is not a folder, and {reason}") from error

    def file(self, name: str, expected: bool = False) -> Path:
        """Its path, where there is nothing if the repository lacks it. A failed download raises if it is `expected`."""
        if self._is_remote and hub.try_to_load_from_cache(self.name, name, revision=self.folder.name) is None:
            try:
                self._download(name, self.folder.name)
            except CheckpointError as error:
                if expected or not isinstance(error.__cause__, EntryNotFoundError):
                    raise
        return self.folder / name


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, it takes a byte-order mark.
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, expected an object")
    return content
