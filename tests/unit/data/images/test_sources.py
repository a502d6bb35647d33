import gzip
import inspect
import io
import json
import pkgutil
import shutil
import struct
import tarfile
import unicodedata

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from support.images import CLASSES, backdate, evaluate, picture, same, same_samples, train
from torchvision import datasets

from dstrain.data import DATASETS
from dstrain.data.images.folder import ImageFolder
from dstrain.data.images.list_file import ImageList
from dstrain.data.images.small import FASHION_ROOT, Digits, FashionMnist
from dstrain.data.images.synthetic import SyntheticImages
from dstrain.data.images.tar import WebDataset
from dstrain.data.listing import index_folder
from dstrain.errors import UserError


def named(dataset):
    return [(dataset.name(index), int(label)) for index, label in enumerate(dataset.labels)]


@pytest.mark.parametrize(
    "target", [name for name, path in DATASETS.items() if path.split(".")[2] not in ("text", "clouds")]
)
def test_every_image_source_takes_the_image_settings(target):
    parameters = inspect.signature(pkgutil.resolve_name(DATASETS[target])).parameters
    assert {"size", "mean", "std", "crop_pct", "interpolation", "cache", "augment"} <= set(parameters)


def test_class_folders_are_read_as_by_torchvision(folder):
    (folder / "ant" / "more").mkdir()
    picture(0).save(folder / "ant" / "more" / "Ünï cödé.JPG")
    reference = datasets.ImageFolder(folder)
    for stray in (".ipynb_checkpoints/a.png", "bee/.ipynb_checkpoints/a.png", "bee/._04.png", "__MACOSX/ant/a.png"):
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_bytes(b"junk")
    (folder / "cow" / "Thumbs.db").touch()
    (folder / "empty").mkdir()
    dataset = ImageFolder(root=folder)
    assert (dataset.classes, named(dataset)) == (reference.classes, reference.samples)


def test_bad_folders(folder, tmp_path):
    with pytest.raises(UserError, match=r"imagse does not exist\. Did you mean 'images'"):
        ImageFolder(root=tmp_path / "imagse")
    with pytest.raises(UserError, match="one folder per class"):
        ImageFolder(root=folder / "ant")
    for split in ("train", "val"):
        shutil.copytree(folder, tmp_path / "set" / split)
    with pytest.raises(UserError, match="holds the splits"):
        ImageFolder(root=tmp_path / "set")
    (folder / "ant" / "loop").symlink_to(folder)
    with pytest.raises(UserError, match="loop is a link"):
        ImageFolder(root=folder)


def test_validation_takes_the_training_classes(folder):
    shutil.rmtree(folder / "ant")
    dataset = ImageFolder(root=folder, size=8)
    dataset.use_classes(CLASSES)
    assert evaluate(dataset)[0].batch[1].tolist() == [1] * 4 + [2] * 4
    with pytest.raises(UserError, match=r"08\.png: the training set has no class 'cow'\. Did you mean 'cows'"):
        dataset.use_classes(["bee", "cows"])


def test_the_fingerprint_follows_the_samples_and_not_their_place(folder, tmp_path):
    before = ImageFolder(root=folder).fingerprint()
    backdate(moved := shutil.copytree(folder, tmp_path / "moved"))
    assert ImageFolder(root=moved, cache=False).fingerprint() == before
    (moved / "ant" / "00.png").rename(moved / "ant" / "0.png")
    after = ImageFolder(root=moved).fingerprint()
    assert [key for key in before if before[key] != after[key]] == ["files"]


def test_the_index_is_used_until_the_folder_changes(folder, monkeypatch):
    backdate(folder)
    files = set(folder.rglob("*"))
    expected = named(ImageFolder(root=folder))
    with monkeypatch.context() as patch:
        patch.setattr("os.scandir", lambda path: pytest.fail(f"{path} was listed again"))
        assert named(ImageFolder(root=folder)) == expected
    (index,) = index_folder().iterdir()
    index.write_bytes(index.read_bytes()[:100])
    assert named(ImageFolder(root=folder)) == expected and set(folder.rglob("*")) == files
    picture(0).save(folder / "cow" / "new.png")
    assert len(ImageFolder(root=folder)) == 13


def test_a_cache_folder_that_cannot_be_written_is_no_obstacle(folder, monkeypatch):
    backdate(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "ant" / "00.png"))
    assert len(ImageFolder(root=folder)) == 12


def test_workers_fill_one_cache(folder):
    dataset = ImageFolder(root=folder, size=8)
    expected, _ = train(dataset, 0, 1, micro=2, workers=2)
    shutil.rmtree(folder)
    cached, unreadable = train(dataset, 0, 1)
    assert same(cached, expected) and not unreadable


@pytest.mark.parametrize(("cache", "kept"), [("auto", 0), (True, 2), (False, 0)])
def test_the_cache_keeps_to_its_budget(folder, monkeypatch, cache, kept):
    monkeypatch.setattr("dstrain.data.images.base.cache_budget", lambda local_ranks: 10_000)
    dataset = ImageFolder(root=folder, size=8, cache=cache)
    evaluate(dataset)
    for file in folder.glob("[ab]*/*"):
        file.unlink()
    assert len(evaluate(dataset, batch=12)[0].unreadable) == 8 - kept


@pytest.mark.parametrize(
    "text",
    [
        "{0} {3}\n{1} {4}\n{2} {3}",
        "\ufeff{0}\t{3}\r\n\r\n{1}\t{4}  \r\n{2}\t{3}\r\n\r\n",
        "sep=,\nOur photos,\n,\npath,label\n{0},{3}\n{1},{4}\n{2},{3}\n",
        "path,label\n{0},{3}\n,\n{1}, {4},\n{2},{3}\n",
        '"file name";"class"\r"{0}";"{3}"\r"{1}";"{4}"\r"{2}";{3}\r',
        '\tLabel\tnote\tfile_name\n\t{3}\t\t{0}\n1\t{4}\t"a\tb"\t{1}\n2\t{3}\tok\t{2}\n',
        "# made from a.jpg 1\n  {0}    {3}\n{1}|{4}\n{2} {3}\n",
    ],
)
@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [(("2", "0"), ["0", "1", "2"], [2, 0, 2]), (("sea lion", "émeu"), ["sea lion", "émeu"], [0, 1, 0])],
)
def test_list_files_as_people_save_them(folder, text, labels, classes, numbers):
    paths = ["ant/00.png", "bee/my café, 1.JPG", str(folder / "cow/08.png")]
    picture(0).save(folder / paths[1])
    spelt = [paths[0].replace("/", "\\"), *paths[1:], *(unicodedata.normalize("NFD", label) for label in labels)]
    (folder / "list.txt").write_bytes(text.format(*spelt).encode())
    dataset = ImageList(file=folder / "list.txt")
    assert dataset.classes == classes
    assert named(dataset) == [(str(folder / path), number) for path, number in zip(paths, numbers, strict=True)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ant/00.png 0\n\nant/01.png\n", r"list\.txt:3: expected an image's path and then its label"),
        (b"ant/00 0\nant/01.png 0", r"list\.txt:1: expected an image's path"),
        (b"ant/00.png,0,train\n", r"list\.txt:1: expected one label"),
        (b"ant/00.png 0 5\n", r"list\.txt:1: expected one label"),
        (b"ant/00.png 0\nant/01.png #N/A", r"list\.txt:2: the label is missing"),
        (b"a.png 0\nb.png 1\nc.png 1?", r"list\.txt:3: the label '1\?' is no number"),
        (b"a.png Cat\nb.png cat\nc.png cat", r"list\.txt:1: the label 'Cat' is nearly 'cat'"),
        (b"label,path\ncat,a,b.png", r"list\.txt:2: expected the 2 columns"),
        (b"ant/00.png 0\nant/01.png -1", r"list\.txt:2: the label '-1' is not a whole number"),
        (b"ant/00.png 0.5", "the label '0.5' is not a whole number"),
        (b"ant/00.png 99999999999", "is not a whole number from 0 to"),
        (b"ant/00.png 0\ncaf\xe9.png 1", r"list\.txt:2: this is not UTF-8"),
        (b"a" * 10_000, r"list\.txt:1: the line has over"),
        (b"\n", "lists no images"),
        (b"elsewhere/00.png 0", "Set 'root'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_list_files(folder, content, message):
    (folder / "list.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        ImageList(file=folder / "list.txt")


def test_a_list_gives_the_folders_samples(folder, tmp_path):
    lines = [f"{file.relative_to(folder)} {file.parent.name}\n" for file in sorted(folder.rglob("*.png"))]
    (tmp_path / "list.txt").write_text("".join(lines))
    listed, found = ImageList(file=tmp_path / "list.txt", root=folder, size=8), ImageFolder(root=folder, size=8)
    assert same_samples(listed, found) and listed.fingerprint() == found.fingerprint()


def write_tar(file, members, mode="w"):
    with tarfile.open(file, mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


@pytest.fixture
def shards(folder, tmp_path):
    (root := tmp_path / "shards").mkdir()
    for number, name in enumerate(CLASSES):
        members = {"./._00.png": b"junk"}
        for file in sorted((folder / name).iterdir()):
            suffix, label = ("json", json.dumps({"label": name})) if number else ("cls", f"{name}\n")
            members |= {f"./{file.stem}.{suffix}": label.encode(), f"./{file.stem}.PNG": file.read_bytes()}
        write_tar(root / f"part-{number:02}.tar", members)
    return root


@pytest.mark.parametrize("pattern", ["", "part-*.tar", "part-{00..02}.tar"])
def test_tar_shards_give_the_folders_samples(folder, shards, pattern):
    backdate(shards)
    for _ in ("scanned", "remembered"):
        assert same_samples(WebDataset(root=shards / pattern, size=8), ImageFolder(root=folder, size=8))


@pytest.mark.parametrize("length", [0, 100, 1024, 1100, 2048, 3000])
def test_a_truncated_tar_is_refused(shards, length):
    victim = shards / "part-01.tar"
    victim.write_bytes(victim.read_bytes()[:length])
    with pytest.raises(UserError, match=r"part-01\.tar is truncated"):
        WebDataset(root=shards)


def test_bad_tars(shards):
    with pytest.raises(UserError, match=r"part-03\.tar does not exist"):
        WebDataset(root=shards / "part-{00..03}.tar")
    for members, mode, message in [
        ({"a.png": b"x"}, "w", "a.png has no label"),
        ({"a.png": b"x", "a.json": b"{}"}, "w", "a.json holds no label"),
        ({"a.png": b"x", "a.cls": b"1"}, "w:gz", "compressed"),
        ({"a.txt": b"x"}, "w", "holds no images"),
    ]:
        write_tar(shards / "bad.tar", members, mode)
        with pytest.raises(UserError, match=message):
            WebDataset(root=shards / "bad.tar")


def test_digits_are_scikit_learns_in_two_disjoint_parts():
    reference = load_digits()
    for split, rows in (("val", np.s_[::5]), ("train", np.arange(1797) % 5 > 0)):
        images, labels = evaluate(Digits(split=split, mean=0, std=1), batch=2000)[0].batch
        np.testing.assert_allclose(images[:, 0], reference.images[rows] / 16, atol=0.51 / 255)
        assert labels.tolist() == reference.target[rows].tolist()


def test_model_defaults(folder):
    cfg = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "crop_pct": 0.9, "interpolation": "lanczos"}
    for dataset, extra, shape in [
        (Digits(), {}, (3, 8, 8)),
        (Digits(), {"input_size": (1, 32, 32)}, (1, 8, 8)),
        (Digits(size=12), {}, (3, 12, 12)),
        (Digits(), {"fixed_input_size": True}, (3, 32, 32)),
        (SyntheticImages(size=(6, 9)), {"fixed_input_size": True}, (3, 6, 9)),
        (ImageFolder(root=folder), {}, (3, 32, 32)),
        (ImageFolder(root=folder, size=20), {}, (3, 20, 20)),
    ]:
        dataset.use_model_defaults(cfg | extra)
        assert dataset[0][0].shape == shape and dataset.channels == shape[0]
    digits = Digits(std=0.5)
    digits.use_model_defaults(cfg)
    assert digits[0][0][:, 0, 0].tolist() == pytest.approx([-0.2, -0.4, -0.6])  # a black pixel


def test_synthetic_classes_carry_over_to_the_held_out_split():
    (images, labels), (held_out, expected) = (
        evaluate(SyntheticImages(count=70, num_classes=7, split=split), batch=70)[0].batch for split in ("train", "val")
    )
    distances = torch.cdist(held_out.flatten(1), images.flatten(1))
    assert distances.min() > 1 and torch.equal(labels[distances.argmin(1)], expected)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def test_idx_files(tmp_path):
    images, labels = np.arange(60).reshape(3, 4, 5), idx(np.array([9, 0, 3]))
    with pytest.raises(UserError, match="has no file t10k-images"):
        FashionMnist(root=tmp_path, split="val")
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(images))
    (label_file := tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    image, label = FashionMnist(root=tmp_path, split="val", mean=0, std=1 / 255)[2]
    assert label == 3 and np.allclose(image[0], images[2])
    for content, message in [
        (gzip.compress(labels)[:-9], "cannot be read"),
        (gzip.compress(labels[:-1]), "shorter than its shape"),
        (gzip.compress(b"<html>Not found</html>"), "is not an IDX file"),
        (gzip.compress(idx(np.array([1, 2]))), "has 2 labels"),
        (gzip.compress(idx(np.array([1, 2, 10]))), "has the label 10"),
    ]:
        label_file.write_bytes(content)
        with pytest.raises(UserError, match=message):
            FashionMnist(root=tmp_path, split="val")


@pytest.mark.skipif(not FASHION_ROOT.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_debians_fashion_mnist():
    dataset = FashionMnist(split="test")
    assert np.bincount(dataset.labels).tolist() == [1000] * 10 and dataset.classes[dataset[0][1]] == "Ankle boot"
