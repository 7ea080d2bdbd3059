from tests.native import run_python

FILES = {
    "toy.py": """
class Box:
    def __init__(self, data):
        self.data, self.shape = data, data.shape
    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)
""",
    "toy_bridge/__init__.py": """
import bridges as br
TOY = br.Framework("toy", package="toy_bridge", modules=("toy",), requirement="toy")
""",
    "toy_bridge/arrays.py": """
import bridges as br, numpy as np, toy
class ToyArrays(br.Arrays):
    name, types, dtypes = "toy", (toy.Box,), {np.dtype("float32")}
    def dtype(self, x):
        return x.data.dtype
    def from_dlpack(self, producer):
        return toy.Box(np.from_dlpack(producer))
ARRAYS = ToyArrays()
""",
    "toy_bridge-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: toy-bridge\nVersion: 1\n",
    "toy_bridge-1.dist-info/entry_points.txt": "[bridges.frameworks]\ntoy = toy_bridge:TOY\n",
}


def test_a_framework_from_another_package(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    done = run_python(
        """
        import bridges as br, numpy as np, toy, torch
        with br.record_transfers() as log:
            x = br.to_torch(toy.Box(np.arange(3, dtype="float32")))
            box = br.convert(x, "toy")
            br.convert(x[::2], "toy")
        x += 1
        print(box.data.tolist(), [(entry.source, entry.target, entry.reason) for entry in log])
        """,
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert done.stdout.strip() == (
        "[1.0, 2.0, 3.0] [('toy', 'torch', None), ('torch', 'toy', None), ('torch', 'toy', 'not contiguous')]"
    )
