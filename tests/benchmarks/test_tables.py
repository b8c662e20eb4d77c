import re

import tables

PAGE = """Text.

```sh
python benchmarks/a.py
```

| old |
|-----|

More text.

```sh
python benchmarks/b.py
```

| kept |
"""


def test_a_commands_tables_are_replaced_and_nothing_else():
    found = tables.refreshed(PAGE, lambda x: f"chatter\n| {x} |\n\n| second |\n", only="a.py")
    assert found == PAGE.replace("| old |\n|-----|\n", "| benchmarks/a.py |\n\n| second |\n")


def test_every_table_of_figures_comes_from_a_command():
    rest = tables.refreshed(tables.PAGE.read_text("utf-8"), lambda _: "")
    assert not re.search(r"^\|", rest, re.M)
