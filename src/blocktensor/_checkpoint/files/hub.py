"""Models on the Hugging Face hub: their names, the client's cache, and reading parts of a file that stays there."""

import glob
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import CheckpointError, NotFoundError, bad_file
from .fields import MAX_HEADER_BYTES
from .mapping import Bytes
from .progress import Bar

_PAGE = 1 << 16  # the least that one request asks for, so that neighbouring small tensors come together


class Repository(NamedTuple):
    name: str
    revision: str | None  # a branch, a tag or a commit

    def listing(self) -> tuple["Repository", list[str]]:
        """The repository at the commit that the revision names now, and the names of its files."""
        from huggingface_hub import constants, model_info

        info = model_info(self.name, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return self._replace(revision=info.sha), [each.rfilename for each in info.siblings or ()]

    def download(self, files: Iterable[str]) -> Path:
        """Bring these files into the cache, and return their folder."""
        from huggingface_hub import snapshot_download

        patterns = list(map(glob.escape, files))
        return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=patterns, tqdm_class=Bar))

    def copy(self, file: str, folder: Path) -> Path:
        """Download a file, and leave the cache alone."""
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, revision=self.revision, local_dir=folder, tqdm_class=Bar))

    def cached(self) -> Path | None:
        """The revision's folder in the cache, with whatever files it has. This needs no network."""
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=[], local_files_only=True))
        except (FileNotFoundError, ValueError):
            return None

    def part(self, file: str, start: int, nbytes: int) -> tuple[bytes, int]:
        """Up to `nbytes` of a file, and its whole size."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url, timeout = hf_hub_url(self.name, file, revision=self.revision), constants.HF_HUB_DOWNLOAD_TIMEOUT
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + nbytes - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
            hf_raise_for_status(response)
            if not (size := re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))):
                raise bad_file(f"{self.name}/{file}", "the server does not send parts of it", "download it first")
            return response.read(), int(size[1])


def unavailable(name: str, error: Exception) -> CheckpointError:
    cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    cause = f"there is no such path, and neither the hub nor its cache gives it ({cause})"
    return bad_file(name, cause, "check the name, your token and the network", NotFoundError)


class RemoteFile:
    """A file of tensors on the hub, of which only the ranges that are read get downloaded.

    The parsers want a path. So this makes a sparse file of the right size, which holds the start of the real one:
    all of a safetensors header, and enough of any other file to tell its kind.
    """

    first_look = 1 << 20

    def __init__(self, repository: Repository, file: str, path: Path) -> None:
        self._repository, self._file, self._pages = repository, file, lru_cache(maxsize=4)(self._fetch)
        self._start, self._size = repository.part(file, 0, _PAGE)
        if self._start[8:9] == b"{" and (length := int.from_bytes(self._start[:8], "little")) <= MAX_HEADER_BYTES:
            self.peek(0, 8 + length)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stand_in:
            stand_in.write(self._start)
            stand_in.truncate(self._size)

    def __len__(self) -> int:
        return self._size

    def _fetch(self, start: int, end: int) -> bytes:
        try:
            return self._repository.part(self._file, start, end - start)[0]
        except Exception as error:  # the hub's client and its transports raise many exception types
            raise unavailable(f"{self._repository.name}/{self._file}", error) from error

    def peek(self, start: int, nbytes: int) -> Bytes:
        end = min(start + nbytes, self._size)
        if start == 0 and end > len(self._start):
            self._start += self._fetch(len(self._start), end)
        if end <= max(len(self._start), start):
            return np.frombuffer(self._start, np.uint8)[start:end]
        first = start - start % _PAGE
        return np.frombuffer(self._pages(first, end + -end % _PAGE), np.uint8)[start - first : end - first]

    def read(self, start: int, nbytes: int) -> Tensor:
        return torch.from_numpy(self.peek(start, nbytes).copy())
