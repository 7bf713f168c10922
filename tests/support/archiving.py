"""Real zip and tar files."""

import io
import tarfile
import zipfile

from support import CLASSES, make_image


def encode_png(kind, seed):
    make_image(kind, seed).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def read_tree(root, prefix=""):
    paths = sorted(path for path in root.rglob("*") if path.is_file())
    return {prefix + path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def make_class_files(per_class=2, prefix="", first_seed=0):
    return {
        f"{prefix}{name}/{kind}-{n}.png": encode_png(kind, n)
        for kind, name in enumerate(CLASSES)
        for n in range(first_seed, first_seed + per_class)
    }


def make_samples(count, first_seed=0, sidecar=lambda kind: {"cls": str(kind)}):
    """The files of a WebDataset shard. Keys restart in every shard."""
    files = {}
    for n in range(count):
        files |= {f"{n:04d}.{ext}": text.encode() for ext, text in sidecar(n % 3).items()}
        files[f"{n:04d}.png"] = encode_png(n % 3, first_seed + n)
    return files


def write_archive(path, files, compression=zipfile.ZIP_DEFLATED):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    return write_tar(path, files.items())


def write_tar(path, members):
    """`members` holds (name, content) pairs, whose names may repeat."""
    with tarfile.open(path, "w", encoding="utf-8") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def write_legacy_archive(path, files, encoding):
    """Store the names in `encoding`, with no flag that declares it."""
    raw_names = [name.encode(encoding) for name in files]
    if path.suffix == ".tar":
        names = [name.decode(errors="surrogateescape") for name in raw_names]
        return write_tar(path, zip(names, files.values(), strict=True))
    placeholders = [f"{n}Z".ljust(len(name), "Q") for n, name in enumerate(raw_names, 100)]
    content = write_archive(path, dict(zip(placeholders, files.values(), strict=True))).read_bytes()
    for placeholder, name in zip(placeholders, raw_names, strict=True):
        content = content.replace(placeholder.encode(), name)
    path.write_bytes(content)
    return path
