import subprocess
import sys
import tempfile

from ovbatch_core.scratch import scratch_folder

HOLD = """from ovbatch_core.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "rows").touch()
    print(flush=True)
    input()"""


def test_a_folder_is_kept_while_its_process_lives_and_removed_after_it_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (users_own := tmp_path / "ovbatch-results/files").mkdir(parents=True)
    with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        with scratch_folder() as first, scratch_folder() as second:
            assert first.is_dir()
            assert second.is_dir()
        assert len(list(tmp_path.rglob("rows"))) == 1
        owner.kill()
    with scratch_folder():
        pass
    assert sorted(tmp_path.rglob("*")) == [users_own.parent, users_own]
