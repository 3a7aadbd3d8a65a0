"""One run of `migrate`, from paths and a plan to changed files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from attn_inputs.analysis.corpus import Corpus
from attn_inputs.analysis.errors import InputError, RefusedFileError
from attn_inputs.analysis.program import Program
from attn_inputs.analysis.reference import Reference
from attn_inputs.analysis.source import Source
from attn_inputs.analysis.survey import Progress, Survey
from attn_inputs.analysis.targets import Target, Targets
from attn_inputs.analysis.tree import Tree, find_tree
from attn_inputs.migrate import transaction
from attn_inputs.migrate.change import Change, new_name
from attn_inputs.migrate.git import Branch, tracked_but_ignored
from attn_inputs.migrate.history import History
from attn_inputs.migrate.plan import Plan
from attn_inputs.migrate.record import Record
from attn_inputs.migrate.remarks import remarks_on_plan
from attn_inputs.migrate.selection import Selection, Selector


@dataclass
class Outcome:
    selection: Selection
    changes: dict[Source, Change]
    errors: list[RefusedFileError]
    remarks: list[str]
    # How many files an interrupted run had left to this one.
    resumed: int


def migrate(
    paths: Sequence[Path],
    plan: Plan,
    *,
    write: bool = True,
    since: str | None = None,
    progress: Progress = iter,
) -> Outcome:
    tree = find_tree(paths)
    for path in tracked_but_ignored(tree.root) if (tree.root / ".git").exists() else ():
        tree.add(path)
    with transaction.locked(tree.root):
        history = History(tree)
        resumed = _resume(history, write)
        branch = Branch(tree.root, since) if since is not None else None
        survey = _survey(tree, plan, history, progress)
        selection = Selector(survey, history, branch).selection
        changes = {s: Change(s, found) for s, found in _by_source(selection.renamed).items()}
        corpus = survey.program.corpus
        outcome = Outcome(
            selection, changes, corpus.errors(), list(remarks_on_plan(survey)), resumed
        )
        if write:
            _write(outcome, survey, history, is_whole=branch is None)
        return outcome


def _resume(history: History, write: bool) -> int:
    count = 0
    for folder, record in history.records.items():
        if record.unfinished and not write:
            raise InputError(f"a run in {folder} was interrupted; run it again to finish it")
        if record.unfinished:
            count += len(record.unfinished)
            transaction.finish(record, folder / history.path.name)
    return count


def _survey(tree: Tree, plan: Plan, history: History, progress: Progress) -> Survey:
    targets = [Target(r.type, r.fields, frozenset(r.fields.values())) for r in plan.rename]
    renames = {old: new for target in targets for old, new in target.renames.items()}
    corpus = Corpus(tree, renames)
    # Uses of the new names matter only as evidence of what a reused name means.
    evidence = (name for t in targets if history.reused_names(t) for name in t.others)
    sources = corpus.holding_any({*renames, *evidence, *(target.name for target in targets)})
    return Survey(Targets(Program(corpus, renames), targets), progress(sources))


def _write(outcome: Outcome, survey: Survey, history: History, is_whole: bool) -> None:
    tree = survey.program.corpus.tree
    changes, links = _without_links(outcome.changes.values(), tree)
    paths = [*tree.paths, *links] if is_whole else []
    record = history.updated(survey.targets.all, paths, [error.path for error in outcome.errors])
    _mark(record, outcome, survey, is_whole)
    if changes:
        running = [(target.type, target.renames) for target in survey.targets.all]
        record.running = [i for i, a in enumerate(record.renames) if (a.type, a.fields) in running]
    if changes or record != history.records[tree.root]:
        transaction.commit(changes, record, history.path)


def _without_links(changes: Iterable[Change], tree: Tree) -> tuple[list[Change], list[Path]]:
    """One change for each file on disk, and the other names that those files have in the tree."""
    by_inode = {_inode(change.path): change for change in changes}
    if all(change.path.stat().st_nlink == 1 for change in by_inode.values()):
        return list(by_inode.values()), []
    return list(by_inode.values()), [path for path in tree.files if _inode(path) in by_inode]


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _mark(record: Record, outcome: Outcome, survey: Survey, is_whole: bool) -> None:
    tree, selection = survey.program.corpus.tree, outcome.selection
    olds = {old for target in survey.targets.all for old in target.renames}
    for name, marks in record.left.items() if is_whole else ():
        if tree.selects(tree.root / name):
            marks[:] = [mark for mark in marks if mark.partition(" ")[0] not in olds]
    for table, references in ((record.left, selection.to_retry), (record.settled, selection.late)):
        for source, found in _by_source(references).items():
            change = outcome.changes.get(source) or Change(source, [])
            names = ((r, new_name(r) if table is record.settled else r.name) for r in found)
            fresh = (change.marks.at(change.moved(r.offset), name) for r, name in names)
            key = tree.relative(source.path)
            table[key] = sorted({*table.get(key, ()), *fresh})
    record.left = {name: marks for name, marks in sorted(record.left.items()) if marks}
    record.settled = dict(sorted(record.settled.items()))


def _by_source(references: Iterable[Reference]) -> dict[Source, list[Reference]]:
    grouped = defaultdict(list)
    for reference in references:
        grouped[reference.source].append(reference)
    return grouped
