"""A run's `SearchIndex`."""

from pathlib import Path

from coteach.auditing.archive import read_archive
from coteach.auditing.search import SearchIndex
from coteach.errors import CoteachError
from coteach.storage import schema
from coteach.storage.findings import Findings


def read_search_index(directory: Path, findings: Findings) -> SearchIndex:
    """A run that predates the index has the shorter embeddings of its findings."""
    if (path := directory / schema.SEARCH_INDEX).exists():
        if len((index := read_archive(path, SearchIndex)).vectors) != len(findings):
            raise CoteachError(f"{path} is damaged: it does not belong to this run")
        return index
    if (embeddings := findings.get_embeddings()) is None:
        raise CoteachError(f"{directory} has no stored features; train or audit its images again")
    return SearchIndex(embeddings)
