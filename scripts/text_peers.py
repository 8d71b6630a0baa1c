"""What transformers and sentence-transformers answer, in the JSON of Gradloom's text commands."""

from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

Json = dict[str, Any]

# The `aggregation_strategy` for each value of `--group`.
STRATEGIES = {"words": "first", "tokens": "simple", "none": "none"}


def embed(model: str, texts: list[str], **prompt: str) -> object:
    return SentenceTransformer(model, device="cpu").encode(texts, **prompt).tolist()


def classify(model: str, texts: list[str]) -> object:
    """Each text is a pair if it has a tab."""
    inputs = [dict(zip(["text", "text_pair"], text.split("\t"), strict=False)) for text in texts]
    return pipeline("text-classification", model, device="cpu")(inputs, top_k=None, truncation=True)


def rerank(model: str, query: str, texts: list[str]) -> list[list[Json]]:
    scores = CrossEncoder(model, device="cpu").predict([(query, text) for text in texts])
    return [[{"label": "LABEL_0", "score": float(score)}] for score in scores]


def tag(model: str, texts: list[str], group: str) -> list[list[Json]]:
    def span(text: str, found: Json) -> Json:
        start, end = found["start"], found["end"]
        label = found.get("entity_group") or found["entity"]
        place = {"start": start, "end": end, "text": text[start:end]}
        return {"label": label, "score": float(found["score"])} | place

    options: Json = {"aggregation_strategy": STRATEGIES[group]}
    options["ignore_labels"] = [] if group == "none" else ["O"]
    tagger = pipeline("token-classification", model, device="cpu", **options)
    return [[span(text, found) for found in tagger(text)] for text in texts]
