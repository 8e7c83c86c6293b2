"""Which files of a folder are read."""

from barstore.pipeline.sources.find_files import find_files
from barstore.store.format.manifest import DATA


def test_a_folder_is_searched_for_bars_but_not_inside_stores_or_hidden_folders(saved):
    folder = saved("x", "A.csv").parent
    for name in ("2024/B.CSV.gz", f"store/{DATA}", "store/C.csv", ".cache/D.csv", "_SUCCESS"):
        saved("x", name)
    saved("PAR1", "000000_0")
    saved("text", "README")
    (folder / "2024" / "loop").symlink_to(folder)
    others = []
    files = find_files([folder, folder / "A.csv"], others)
    found_by_name = [(file.path.name, file.found) for file in files]
    assert found_by_name == [("000000_0", True), ("B.CSV.gz", True), ("A.csv", False)]
    assert others == [folder / "README"]
