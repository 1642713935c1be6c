import itertools
import json
import os

import pytest

from splitserve import files, output_folder
from splitserve.errors import BadInput
from splitserve.output_folder import OutputFolder


def run(folder, **contents):
    """As a command does, whose main file is `main`."""
    out = OutputFolder(folder, "test")
    out.check(["main", "other"], adopt=out.predates_record("main", os.path.exists))
    for name, content in contents.items():
        out.write(name, content)


def texts(folder):
    found = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in found}


@pytest.mark.parametrize("has_record", [True, False])
def test_a_command_that_is_killed_at_any_write_can_run_again(tmp_path, monkeypatch, has_record):
    write = files.write_atomically
    for num_writes in itertools.count():
        folder, left = tmp_path / str(num_writes), iter(range(num_writes))
        run(folder, main="old main", other="old other")
        if not has_record:
            next(folder.glob(".*")).unlink()

        def dying(path, content, left=left):
            next(left)
            write(path, content)

        with monkeypatch.context() as patch:
            for module in (files, output_folder):
                patch.setattr(module, "write_atomically", dying)
            try:
                run(folder, main="killed", other="killed")
                break
            except StopIteration:
                pass
        run(folder, main="new", other="new")
        kept = [] if has_record else ["old main", "old other"]
        assert sorted(texts(folder).values()) == ["new", "new", *kept]
    assert num_writes >= 6


def test_what_changes_after_the_check_is_kept(tmp_path, capsys):
    out = OutputFolder(tmp_path, "test")
    out.check(["edited", "foreign", "stale"])
    out.write("edited", "ours")
    out.write("stale", "ours")
    for name in ("edited", "foreign", "stale"):
        (tmp_path / name).write_text("mine")
    out.write("edited", "new")
    out.write("foreign", "new")
    out.remove("stale")
    kept = {f"earlier-1/{name}": "mine" for name in ("edited", "foreign", "stale")}
    assert texts(tmp_path) == {"edited": "new", "foreign": "new", **kept}
    assert f"kept as {tmp_path}/earlier-1/edited" in capsys.readouterr().err


def test_a_folder_may_be_a_link_or_be_moved_but_no_link_in_it_is_followed(tmp_path):
    OutputFolder(tmp_path / "first", "test").write("sub/file", "ours")
    (tmp_path / "link").symlink_to((tmp_path / "first").rename(tmp_path / "moved"))
    OutputFolder(tmp_path / "link", "test").check(["sub/file"])
    (tmp_path / "moved/sub").rename(tmp_path / "elsewhere")
    (tmp_path / "moved/sub").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "moved/dangling").symlink_to(tmp_path / "nothing")
    for name in ("sub/file", "sub/new", "dangling"):
        with pytest.raises(BadInput, match="is a symbolic link"):
            OutputFolder(tmp_path / "link", "test").check([name], adopt=True)


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    run(tmp_path, main="ours")
    next(tmp_path.glob(".*")).write_text(json.dumps({"format": 1, "files": {"../mine": []}}))
    with pytest.raises(BadInput, match="outside its folder"):
        run(tmp_path)


def test_a_place_that_cannot_hold_a_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="file is not a folder"):
        run(tmp_path / "file/below")
