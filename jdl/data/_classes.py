"""Decides a data set's classes, and which of them each label in its files means."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from jdl._base.errors import DataError, closest, some
from jdl.data._records import MAX_CLASSES, UNREADABLE, Findings, NameList, Record, plain_name
from jdl.data._spellings import match_classes


class Unnamed(tuple[str, ...]):
    """Stands for classes that no file names. It differs from classes that are really called 0, 1 and 2."""

    def __new__(cls, count: int) -> "Unnamed":
        return super().__new__(cls, map(str, range(count)))


class Alphabetical(tuple[str, ...]):
    """Class names that were sorted, because no file gives their order."""


def are_numbers(names: Sequence[str]) -> bool:
    """Whether each name is its own index."""
    return tuple(names) == Unnamed(len(names))


def check_count(names: Sequence[object] | set, source: str) -> None:
    if len(names) > MAX_CLASSES:
        raise DataError(f"{source}: has {len(names):,} classes, over the limit of {MAX_CLASSES:,}")


def names_in(records: Iterable[Record], source: str) -> Sequence[str]:
    """For files that declare no classes: the names that occur, sorted, or the numbers up to the highest."""
    labels = {each.label for record in records for each in record.objects or () if each is not UNREADABLE}
    check_count(labels, source)
    words = sorted(label for label in labels if isinstance(label, str))
    return Alphabetical(words) if words else Unnamed(1 + max(map(int, labels), default=0))


def refuse_twins(names: Sequence[str], source: str) -> None:
    """For names that no file declares: "Cat" beside "cat" may be a slip, or a capital letter that is a class."""
    spellings = collections.Counter(name.casefold() for name in names)
    if twins := [repr(name) for name in names if spellings[name.casefold()] > 1]:
        raise DataError(
            f"{source}: {' and '.join(twins[:8])} differ only in case. Spell them alike, or if they are different "
            "classes, list all the classes in a classes.txt or with --names (names=)"
        )


def longest(lists: Iterable[NameList | None]) -> NameList | None:
    """Picks the longest list, since labelling tools add to theirs as they go. The training split wins a tie."""
    return max(filter(None, lists), key=lambda each: (len(each.names), "train" in each.where.lower()), default=None)


def renumbered(records: Iterable[Record], declared: NameList, report: Findings) -> Iterator[Record]:
    """Turns labels that count by their own folder's list into those of the whole data set."""
    tables: dict[str, list[int] | None] = {}
    for record in records:
        own = record.own_names
        if own and own.where not in tables:
            tables[own.where] = _table(own, declared, report)
        if own is None or (table := tables[own.where]) is None:
            yield record
            continue
        objects = []
        for each in record.objects or ():
            if each is UNREADABLE or isinstance(each.label, str):
                objects.append(each)
            elif each.label < len(table):
                objects.append(each._replace(label=table[each.label]))
            else:
                report.fault(f"{each.where}: unknown class {each.label}; {own.where} names {len(table)}")
                objects.append(UNREADABLE)
        yield record._replace(objects=record.objects and objects)


def _table(own: NameList, declared: NameList, report: Findings) -> list[int] | None:
    """For each of a folder's classes, its index in the data set's. None if the numbers stand."""
    ours, theirs = (list(map(plain_name, each.names)) for each in (own, declared))
    if ours[: len(theirs)] == theirs[: len(ours)]:
        return None
    if isinstance(declared.names, Unnamed):
        raise DataError(f"{declared.where}: says {len(theirs)} classes, but {own.where} names {len(ours)}")
    if declared.described:
        for number, index in enumerate(match_classes(ours, theirs)):
            if index not in (None, number) and theirs[number : number + 1] != [ours[number]]:
                raise DataError(
                    f"{own.where}: has {ours[number]!r} as class {number}, but {declared.where} as class {index}. "
                    "Delete or mend the one that the labels do not count by"
                )
        report.remark(own.where, f"has other names for its classes than {declared.where}, which is followed")
        return None
    places = {name: place for place, name in enumerate(theirs)}
    if strangers := [name for name in ours if name not in places]:
        raise DataError(f"{own.where} and {declared.where} name different classes, such as {strangers[0]!r}")
    return [places[name] for name in ours]


class ClassMap:
    """From the labels of files whose classes are `own` to the classes `wanted`: by name, wherever there are names.

    `unknown` counts the objects of classes that are not wanted. They are faults, or with `skip_unknown` map to None.
    """

    def __init__(self, own: Sequence[str], wanted: Sequence[str], source: str, skip_unknown: bool) -> None:
        self.unknown = collections.Counter[str]()
        self._skip_unknown = skip_unknown
        self._own = own
        self._wanted = wanted
        shared = {name: index for name, index in zip(own, match_classes(own, wanted), strict=True) if index is not None}
        self._index = {name: index for index, name in enumerate(wanted)} | shared
        # Names that are all numbers, and of which the other side has none, are stand-ins for no names.
        stand_ins = not shared and (are_numbers(own) or are_numbers(wanted))
        self._by_position = isinstance(own, Unnamed) or tuple(own) == tuple(wanted) or stand_ins
        if stand_ins and isinstance(own, Alphabetical):
            refuse_guessed_order(own, source)
        self._own_index = {name: index for index, name in enumerate(own)}
        if not (shared or self._by_position):
            raise DataError(
                f"{source}: none of its classes ({some(own, 6)}) is among the names given ({some(wanted, 6)})"
            )

    def __call__(self, label: int | str) -> int | None:
        if isinstance(label, int) and self._by_position and label < len(self._wanted):
            return label
        if isinstance(label, int) and label >= len(self._own):
            count = len(self._wanted if self._by_position else self._own)
            raise DataError(f"unknown class {label}; the {count} classes are numbered from 0 to {count - 1}")
        name = self._own[label] if isinstance(label, int) else label
        index = (self._own_index if self._by_position else self._index).get(name, len(self._wanted))
        if index < len(self._wanted):
            return index
        self.unknown[name] += 1
        if self._skip_unknown:
            return None
        if isinstance(label, int) and self._by_position:
            count = len(self._wanted)
            raise DataError(f"unknown class {label}; the {count} classes are numbered from 0 to {count - 1}")
        near = closest(name, self._wanted[:100])
        hint = f"did you mean {near!r}?" if near else f"the choices are {some(self._wanted, 6)}"
        raise DataError(f"unknown class {name!r}; {hint}")


def refuse_guessed_order(names: Sequence[str], source: str) -> None:
    if len(names) > 1:
        raise DataError(
            f"{source}: no file gives the order of its classes ({some(names, 6)}), and the model has no names to match "
            "them by; give the model's names with --names (names=)"
        )
