"""Sampling of a five-topic corpus from Newsroom, which has no labels, by article URL."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable
from urllib.parse import urlsplit

import pyarrow as pa

from raysuite.data.hashing import hash_texts
from raysuite.data.readers.columns import KEEP_PREFIX

_URL_SECTIONS_BY_TOPIC = {
    "business": ("business", "money", "finance", "economy"),
    "entertainment": ("entertainment", "showbiz"),
    "health": ("health",),
    "sports": ("sports", "sport"),
    "technology": ("technology", "tech"),
}
TOPICS = list(_URL_SECTIONS_BY_TOPIC)
_WEB_ARCHIVE_PREFIX = re.compile(r"^https?://web\.archive\.org/web/[^/]+/")


def infer_topic(url: str) -> str | None:
    """Return the topic named by a subdomain or directory of `url`, or None unless exactly one is.

    The last path segment is ignored, because it is the article's title.
    """
    try:
        url_parts = urlsplit(_WEB_ARCHIVE_PREFIX.sub("", url.lower()))
    except ValueError:
        return None
    segments = {
        *(url_parts.hostname or "").split(".")[:-2],
        *url_parts.path.rstrip("/").split("/")[:-1],
    }
    topics = [
        topic
        for topic, sections in _URL_SECTIONS_BY_TOPIC.items()
        if segments.intersection(sections)
    ]
    return topics[0] if len(topics) == 1 else None


def sample_by_topic(
    examples: Iterable[pa.Table], max_rows_per_topic: int
) -> tuple[pa.Table, Counter[str]]:
    """Sample up to `max_rows_per_topic` distinct texts per topic, selected by their hashes.

    Return a table of `text`, `url` and `label`, and the number of skipped rows per reason.
    """
    heaps: dict[str, list[tuple[int, str, str]]] = {topic: [] for topic in TOPICS}
    seen_hashes, skip_counts = set[int](), Counter[str]()
    for table in examples:
        texts, urls = table["text"].to_pylist(), table[f"{KEEP_PREFIX}url"].to_pylist()
        rows = zip(
            hash_texts(texts).tolist(), texts, urls, table["reason"].to_pylist(), strict=True
        )
        for text_hash, text, url, reason in rows:
            topic = infer_topic(str(url))
            if reason or topic is None or text_hash in seen_hashes:
                skip_counts[reason or ("a repeated text" if topic else "no single topic")] += 1
                continue
            seen_hashes.add(text_hash)
            heapq.heappush(heaps[topic], (text_hash, text, url))
            if len(heaps[topic]) > max_rows_per_topic:
                heapq.heappop(heaps[topic])
                skip_counts["a topic that is full"] += 1
    sampled_rows = sorted((*row, topic) for topic, heap in heaps.items() for row in heap)
    columns = {
        name: [row[index] for row in sampled_rows]
        for index, name in enumerate(("text", "url", "label"), 1)
    }
    return pa.table(columns), skip_counts
