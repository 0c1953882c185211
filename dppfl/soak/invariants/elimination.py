"""Gaussian elimination on sparse rows."""

from collections.abc import Container, Hashable, Iterable

# Coefficients by unknown. A stream or a pad is named by bytes, and an update by its client.
Row = dict[Hashable, int]


def learnable(rows: Iterable[Row], known: Container[Hashable], prime: int) -> list[Row]:
    """A basis of the combinations of rows in which no unknown stream is left."""
    pivots: dict[Hashable, Row] = {}
    for given in rows:
        row = {name: value % prime for name, value in given.items() if value and name not in known}
        for pivot, other in pivots.items():  # No row holds an earlier row's pivot.
            if factor := row.get(pivot):
                for name, value in other.items():
                    row[name] = (row.get(name, 0) - factor * value) % prime
                row = {name: value for name, value in row.items() if value}
        if row:
            pivot = next((name for name in row if isinstance(name, bytes)), next(iter(row)))
            inverse = pow(row[pivot], -1, prime)
            pivots[pivot] = {name: value * inverse % prime for name, value in row.items()}
    return [row for pivot, row in pivots.items() if not isinstance(pivot, bytes)]
