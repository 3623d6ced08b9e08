"""Compare scstab's neighbour search with faiss and pynndescent at equal recall.

Each library's search parameter is raised until it reaches scstab's recall, or takes ten times as
long as scstab. Only the last setting is timed, including index construction. faiss is timed on a
sample of the queries, and that time is scaled to all of them.

python benchmarks/neighbor_search.py [DATASET ...] [--libraries NAME ...]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from common import GENERATED_MILLION, describe_machine, get_representation_key, load_dataset
from sklearn.metrics import pairwise_distances_chunked

from scstab._kernels.neighbors import search_neighbors

K = 30  # This includes the cell itself.
QUERY_COUNT = 2_000
MAX_TARGET_RECALL = 0.999
"""On small data scstab is exact, which no approximate index guarantees."""
DATASETS = ("melanoma_16k", "cytof_160k", GENERATED_MILLION, "resampled_1m")


class SearchResult(NamedTuple):
    setting: str
    seconds: float
    neighbors: np.ndarray
    """The neighbours of the sampled cells."""


def call_with_timer(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    value = call()
    return time.perf_counter() - start, value


def generate_increasing_values(value: int) -> Iterator[int]:
    while True:
        yield value
        value += 1 + value // 5


def search_with_scstab(coordinates: np.ndarray, sample: np.ndarray) -> SearchResult:
    search_neighbors(coordinates[:1000], K - 1)
    seconds, neighbors = call_with_timer(partial(search_neighbors, coordinates, K - 1, n_jobs=None))
    return SearchResult("default", seconds, np.column_stack([sample, neighbors.indices[sample]]))


def search_with_faiss(
    kind: str, coordinates: np.ndarray, sample: np.ndarray
) -> Iterator[SearchResult]:
    import faiss

    index_type, parameter, initial_value = {
        "ivf": (f"IVF{int(1.5 * len(coordinates) ** 0.5)},Flat", "nprobe", 2),
        "hnsw": ("HNSW32", "efSearch", K),
    }[kind]
    index = faiss.index_factory(coordinates.shape[1], index_type)
    build_seconds, _ = call_with_timer(lambda: (index.train(coordinates), index.add(coordinates)))
    for value in generate_increasing_values(initial_value):
        faiss.ParameterSpace().set_index_parameter(index, parameter, value)
        seconds, (_, neighbors) = call_with_timer(partial(index.search, coordinates[sample], K))
        yield SearchResult(
            f"{parameter}={value}",
            build_seconds + seconds * len(coordinates) / len(sample),
            neighbors,
        )


def search_with_pynndescent(coordinates: np.ndarray, sample: np.ndarray) -> Iterator[SearchResult]:
    from pynndescent import NNDescent

    def build_index(cells: np.ndarray, k: int) -> np.ndarray:
        return NNDescent(cells, n_neighbors=k, random_state=0, n_jobs=-1).neighbor_graph[0]

    build_index(coordinates[:2000], K)  # This compiles, for a minute or more.
    for n_neighbors in (K, 3 * K // 2, 2 * K, 3 * K, 4 * K):
        seconds, neighbors = call_with_timer(partial(build_index, coordinates, n_neighbors))
        yield SearchResult(f"n_neighbors={n_neighbors}", seconds, neighbors[sample, :K])


LIBRARIES = {
    "faiss-ivf": partial(search_with_faiss, "ivf"),
    "faiss-hnsw": partial(search_with_faiss, "hnsw"),
    "pynndescent": search_with_pynndescent,
}


def compare_libraries(name: str, libraries: list[str]) -> None:
    adata = load_dataset(name)
    coordinates = np.ascontiguousarray(adata.obsm[get_representation_key(adata)], np.float32)
    sample = np.random.default_rng(0).choice(len(coordinates), QUERY_COUNT, replace=False)
    chunks = pairwise_distances_chunked(
        coordinates[sample],
        coordinates,
        reduce_func=lambda distances, _: np.argpartition(distances, K)[:, :K].copy(),
        working_memory=200,
    )
    exact_neighbors = np.concatenate(list(chunks))

    def compute_recall(result: SearchResult) -> float:
        return (exact_neighbors[:, :, None] == result.neighbors[:, None]).any(axis=2).mean()

    def print_result(library: str, result: SearchResult) -> None:
        print(
            f"{name:14}{library:13}{result.setting:17}{result.seconds:8.2f} s, "
            f"recall {compute_recall(result):.3f}",
            flush=True,
        )

    print_result("scstab", kernel_result := search_with_scstab(coordinates, sample))
    target_recall = min(compute_recall(kernel_result), MAX_TARGET_RECALL)
    for library in libraries:
        for result in LIBRARIES[library](coordinates, sample):
            if (
                compute_recall(result) >= target_recall
                or result.seconds > 10 * kernel_result.seconds
            ):
                break
        print_result(library, result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", metavar="DATASET", default=DATASETS)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    arguments = parser.parse_args()
    print(describe_machine(), flush=True)
    for dataset in arguments.datasets:
        compare_libraries(dataset, arguments.libraries)
