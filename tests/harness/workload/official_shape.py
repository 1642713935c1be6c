"""A DataFrame with the columns of MLPerf's OpenOrca file, and made-up rows.

`python official_shape.py FILE` pickles one. That is how `pickles/` was made, under older pandas.
"""

import sys

import pandas as pd


def openorca_frame(prompt_lens=(3, 5, 4)):
    rows = range(len(prompt_lens))
    frame = pd.DataFrame({"id": [f"flan.{row}" for row in rows]})
    frame["system_prompt"] = "Be brief."
    frame["question"] = [f"Question {row}?" for row in rows]
    frame["output"] = [f"R\u00e9ponse {row}." for row in rows]
    frame["input"] = [f"<s>[INST] Question {row}? [/INST]" for row in rows]
    frame["tok_input"] = [[1] + [100 + row % 100] * (prompt_lens[row] - 1) for row in rows]
    frame["tok_output"] = [[1, 7, 8] for _ in rows]
    frame["origin"] = "flan"
    frame["tok_input_length"] = list(prompt_lens)
    frame["tok_output_length"] = 3
    return frame.copy()  # which gathers the columns of one type in a block


if __name__ == "__main__":
    openorca_frame().to_pickle(sys.argv[1])
