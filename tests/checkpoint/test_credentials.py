"""The keys that the first release left in a run's manifests."""

import shutil
from pathlib import Path

from syncline.checkpoint import flex
from syncline.checkpoint.manifest import MANIFEST, read_manifest
from tests.checkpoint.states import Run, make_state

FIRST_RELEASE = Path(__file__).parents[1] / "run/version-1/run/checkpoints/step-000002"
KEY = "a-made-up-key-0123456789"


def test_a_save_takes_the_key_out_of_older_sound_manifests_and_touches_no_other(tmp_path):
    folder = tmp_path / "checkpoints"
    clean = Run(folder, keep=9).save(4, make_state(), config={"seed": 1}) / MANIFEST
    old, damaged, outside = (
        shutil.copytree(FIRST_RELEASE, path)
        for path in (folder / "step-000002", folder / "step-000001", tmp_path / "outside")
    )
    (folder / "step-000003").symlink_to(outside)
    text, expected = (old / MANIFEST).read_text(), read_manifest(old)
    (damaged / MANIFEST).write_text(text.replace(KEY, KEY + "0"))
    (old / MANIFEST).chmod(0o600)
    others = [clean, damaged / MANIFEST, outside / MANIFEST]
    before = [(path.stat().st_ino, path.read_bytes()) for path in others]

    run = Run(folder, keep=9)
    run.store.newest()
    assert KEY in (old / MANIFEST).read_text()
    run.save(5, make_state())

    expected.run_state["config"]["rewards"][0]["args"]["api_key"] = "(hidden-credential)"
    assert read_manifest(old) == expected and KEY not in (old / MANIFEST).read_text()
    flex.verify(old, expected)
    assert (old / MANIFEST).stat().st_mode & 0o777 == 0o600
    assert [(path.stat().st_ino, path.read_bytes()) for path in others] == before
    assert run.names() == [f"step-{step:06}" for step in range(1, 6)]
