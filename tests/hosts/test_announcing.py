import importlib
import sys

from bridges.hosts.announcing import announce_to_keras


def test_the_layer_is_registered_by_a_later_import(tmp_path, monkeypatch):
    (tmp_path / "keras.py").write_text("table = {}\nclass saving:\n    get_custom_objects = lambda: table")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "keras", None)  # This puts the real one back afterwards.
    del sys.modules["keras"]
    finders = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("bridges")]
    monkeypatch.setattr(sys, "meta_path", list(finders))
    announce_to_keras()
    assert list(importlib.import_module("keras").table) == ["bridges>KerasHost"]
    assert sys.meta_path == finders
