"""Turn ranked responses into a table that `rlhf-jax fit` and `rlhf-jax select` read.

Each input line is a JSON object: {"id": ..., "responses": [...], "ranks": [...]}, with the lowest rank best.
Leave out "ranks" for candidates that have no labels. It needs `pip install sentence-transformers`.
"""

import json
import sys
from pathlib import Path

import pandas as pd


def embed_rankings(source, encode):
    rows = []
    for line in filter(str.strip, Path(source).read_text(encoding="utf-8").split("\n")):
        group = json.loads(line)
        ranks = pd.Series(group.get("ranks", [None] * len(group["responses"])), dtype=float).rank(method="min")
        for item, (text, rank) in enumerate(zip(group["responses"], ranks, strict=True)):
            rows.append({"set": group["id"], "item": item, "rank": rank, "text": text})
    table = pd.DataFrame(rows)
    return table.drop(columns="text").assign(embedding=list(encode(table["text"].tolist())))


if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    embed_rankings(sys.argv[1], model.encode).to_parquet(sys.argv[2])
