"""A run's gin bindings: reads them from each source, and says where each came from."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfa_ext.configuration import files, gin_internals, names, received, saved, statements, values
from tfa_ext.configuration.names import Key, key_of, name_of
from tfa_ext.configuration.precedence import Binding, Source, Table
from tfa_ext.configuration.statements import Assignment, Import, Include, Statement
from tfa_ext.errors import ConfigError

_EARLIER = "bound in gin before the run"
_PLAIN_VALUE = re.compile(r"[\w\s.,'()[\]{}:*/+-]*|@(tfa_ext\.)?StandardizedPixels\(\)")


class Bindings:
    """Adds to gin's configuration. Later bindings replace earlier ones.

    Args:
        aliases: Maps a name to the one that it stands for.
        stack: Keeps the code in each run folder that is read hidden from `import`.

    Attributes:
        table: Every binding, and which of them are in force.
        named_packages: The packages that the user's own gin text imports.
        empty_files: The user's files that hold no statement.
    """

    def __init__(self, aliases: Mapping[str, str], stack: contextlib.ExitStack) -> None:
        self.table = Table(aliases)
        self.named_packages: set[str] = set()
        self.empty_files: list[Path] = []
        self._stack = stack
        self._presets: set[str] = set()
        self._chosen: set[str] | None = set()  # by the user of a run whose configuration was read
        self._waiting: list[tuple[Assignment, Source, int]] = []  # saved, and unknown to gin so far
        for (scope, selector), bound in list(gin_internals.BOUND.items()):
            # The program's other settings may be for code that it runs before or after.
            source = Source(name=_EARLIER, is_users=names.is_ours(selector))
            for argument in list(bound):
                value = values.from_python(bound.pop(argument))
                self.table.add((scope, selector, argument), value, _EARLIER, source)

    # Sources, in the order in which a run reads them.

    def read_file(self, name: str | os.PathLike[str]) -> None:
        self._read_file(name, (), is_default=False)

    def read_text(self, text: str, origin: str) -> None:
        parsed = statements.parse(text, origin, is_file=False)
        self._carry_out(parsed, Source(name="gin_param"), ())

    def bind(self, name: str, value: Any, origin: str) -> None:
        """Binds any Python object."""
        with blaming(origin):
            key = key_of(name)
        self.table.add(key, values.from_python(value), origin, Source(name=origin))

    def bind_default(self, name: str, text: str, origin: str) -> None:
        """Binds the text of a value as if it had come first."""
        parsed = statements.parse(f"{name} = {text}", origin, is_file=False)
        self._carry_out(parsed, Source(name=origin, is_default=True, is_users=False), ())

    def read_defaults(self, preset: str) -> None:
        """Reads a preset as if it had come first."""
        self._read_file(files.PRESETS / preset, (), is_default=True)

    def inherit(self, text: str, path: Path, not_inherited: Collection[str]) -> None:
        """Takes a stored run's saved values for whatever is not bound.

        They also stand in for those of any preset that the run has read before, which a release may
        have changed since.
        """
        replaced = [
            each for each in self.table.in_force.values() if self._is_superseded(each, text)
        ]
        for binding in replaced:
            self.table.withdraw(binding.key)
        self._presets |= saved.presets(text) or set()
        left_out = [key for key in map(key_of, not_inherited) if key not in self.table.in_force]
        self._read_saved(text, Source(path, is_default=True, is_users=False, is_received=True))
        for key in left_out:
            self.table.withdraw(key)
        for binding in replaced:
            self.table.give_place_of(binding)

    def inherit_plain(self, text: str, names: Mapping[str, str], origin: str) -> None:
        """Takes settings from another run, unless the user has set them.

        `names` maps theirs to ours. Only values that name no code but our own are taken.
        """
        for theirs, value in saved.values_of(names, text).items():
            binding = self.table.in_force.get(key_of(names[theirs]))
            if _PLAIN_VALUE.fullmatch(repr(value)) and not (binding and binding.source.is_users):
                parsed = statements.parse(f"{names[theirs]} = {value!r}", origin, is_file=False)
                self._carry_out(parsed, Source(name=origin, is_users=False), ())

    def hide_code(self, folder: Path) -> None:
        """Nothing is imported from `folder` for as long as the bindings last."""
        self._stack.enter_context(received.code_hidden(folder))

    def take_waiting(self) -> bool:
        """Binds the saved settings whose configurables have been imported since. True if any."""
        waiting, self._waiting = self._waiting, []
        for assignment, source, number in waiting:
            self._assign_saved(assignment, source, number)
        return len(self._waiting) < len(waiting)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def describe_objects(self) -> None:
        """For the saved configuration. Call it before the run builds on them, and changes them."""
        for binding in self.table.in_force.values():
            if isinstance(binding.value, values.Verbatim):
                binding.value.description = saved.describe(binding.value.value)

    def record(self, name: str, value: Any) -> None:
        """Puts a value that the run chose for itself into the saved configuration."""
        scope, selector, argument = key_of(name)
        gin_internals.USED.setdefault((scope, selector), {})[argument] = value

    # Refusals.

    def check_macros(self) -> None:
        """Refuses a `%name` or `@name` that nothing defines, which gin would only notice on use."""
        for binding in self.table.in_force.values():
            with blaming(binding.origin):
                values.check_defined(binding.value)

    def check_none_waits(self) -> None:
        """Refuses a saved setting that nothing has defined by now, since the run had it."""
        for assignment, _, _ in self._waiting:
            raise ConfigError(
                f"{assignment.origin}: nothing defines {assignment.name}, which the run used. "
                "Import its module or define it first. If it no longer matters, delete that line."
            )

    def explain(self, error: ConfigError) -> ConfigError:
        """Returns `error` with the place that set each setting it names."""
        # Gin and Keras both raise an error anew, `from None`, with their own call stack added.
        while isinstance(error.__context__, ConfigError) and error.__cause__ is None:
            error = error.__context__
        lines = [str(error)]
        for name in error.settings:
            with contextlib.suppress(ConfigError):  # an argument that gin cannot set
                if binding := self.find(name):
                    lines.append(f"{name} comes from {binding.origin}.")
        return ConfigError("\n".join(lines), *error.settings)

    # What is in force.

    def find(self, name: str) -> Binding | None:
        return self.table.find(key_of(name))

    def get(self, name: str, default: Any = None) -> Any:
        scope, selector, argument = key_of(name)
        value = gin_internals.BOUND.get((scope, selector), {}).get(argument, default)
        return value.value if isinstance(value, values.Verbatim) else value

    def text(self, name: str) -> str:
        """A setting as `operative_values` shows it, even before anything has used it."""
        scope, selector, argument = key_of(name)
        parameters = inspect.signature(gin_internals.REGISTRY[selector].wrapped).parameters
        bound = gin_internals.BOUND.get((scope, selector), {})
        return values.text(bound.get(argument, parameters[argument].default))

    def given(self) -> set[str]:
        """The names that the user has bound, in a preset or otherwise."""
        return {
            name_of(key) for key, each in self.table.in_force.items() if not each.source.is_default
        }

    def usual_name(self, name: str) -> str:
        """How `operative_values` names a setting or a macro, without any scope of a setting."""
        if "." not in name:
            return name
        key = ("", *key_of(name)[1:])
        return name_of(self.table.aliases.get(key, key))

    def contradicts(self, name: str, saved_text: str) -> bool:
        """Whether the user has set `name` to something else than a saved configuration has."""
        binding = self.find(name)
        if binding is None:
            return False
        if saved.presets(saved_text) is not None and self._is_superseded(binding, saved_text):
            return False
        ours = self.text(name).replace(values.OBJECT, f"%{saved.PLACEHOLDER}")
        return ours != repr(saved.value_of(name, saved_text))

    def operative_values(self) -> dict[str, str]:
        """The text of every setting in force, defaults included, by name."""
        return {name_of(key): values.text(value) for key, value in _used()}

    def operative_text(self) -> str:
        """The run's saved configuration."""
        for scope, selector, argument in self.table.aliases:
            gin_internals.USED.get((scope, selector), {}).pop(argument, None)
        own = {name_of(key) for key, x in self.table.in_force.items() if self._is_chosen(x)}
        chosen = None if self._chosen is None else self._chosen | own
        return saved.write(self._presets, self.objects(), chosen)

    def objects(self) -> dict[str, str]:
        """What `describe_objects` said of each Python object in force, by the setting's name."""
        return {
            name_of(key): value.description
            for key, value in _used()
            if isinstance(value, values.Verbatim)
        }

    # Reading.

    def _read_file(
        self, name: str | os.PathLike[str], chain: tuple[Path, ...], is_default: bool
    ) -> None:
        place = files.locate(name, chain[-1] if chain else None)
        path, folder = place.resolve(), received.folder_of(place)
        statements.refuse_cycle(path, chain)
        text, label = files.read_text(path), files.label(path)
        if folder is not None or saved.is_saved(text):
            file = path if folder is None else folder / received.CONFIG
            source = Source(file, is_users=False, is_received=folder is not None)
            self._read_saved(text, source, chain)
            return
        parsed, is_preset = statements.parse(text, label), files.is_preset(path)
        if is_preset:
            self._presets.add(label)
        elif not parsed:
            self.empty_files.append(path)
        presets = tuple(files.label(each) for each in (*chain, path) if files.is_preset(each))
        source = Source(path, is_default=is_default, is_users=not is_preset, presets=presets)
        self._carry_out(parsed, source, (*chain, path))

    def _carry_out(self, parsed: list[Statement], source: Source, chain: tuple[Path, ...]) -> None:
        with gin_internals.parsing() as run_import:
            for statement in parsed:
                with blaming(statement.origin):
                    if isinstance(statement, Assignment):
                        value = values.from_statement(statement.value, skip_unknown=False)
                        self.table.add(key_of(statement.name), value, statement.origin, source)
                    elif isinstance(statement, Include):
                        self._read_file(statement.name, chain, source.is_default)
                    else:
                        self._import(statement, source, run_import)

    def _read_saved(self, text: str, source: Source, chain: tuple[Path, ...] = ()) -> None:
        """Outside its run folder it is a file of the user's, who may have added to it."""
        assert source.file is not None
        if source.is_received:
            self.hide_code(source.file.parent)
        earlier = saved.chosen(text)
        self._chosen = None if earlier is None or self._chosen is None else self._chosen | earlier
        added = set() if source.is_received else saved.added_names(text)
        with gin_internals.parsing() as run_import:
            for statement in saved.read(text, str(source.file)):
                with blaming(statement.origin):
                    if isinstance(statement, Assignment):
                        own = source._replace(is_users=statement.name in added)
                        self._assign_saved(statement, own, self.table.next_number())
                    elif isinstance(statement, Import):
                        self._import(statement, source, run_import)
                    elif source.is_received:
                        raise ConfigError(received.NO_INCLUDE)
                    else:
                        self._read_file(statement.name, (*chain, source.file), is_default=False)

    def _import(self, statement: Import, source: Source, run: Callable[[Any], None]) -> None:
        module = statement.statement.module
        if source.file is None or not source.is_received:
            self.named_packages.add(module.partition(".")[0])
            run(statement.statement)
        elif received.may_define_settings(module):
            received.check_import(module, source.file.parent)
            run(statement.statement)

    def _assign_saved(self, assignment: Assignment, source: Source, number: int) -> None:
        """A configurable of the environment's is not defined until the environment is imported."""
        name = names.as_when_saved(assignment.name)
        if not (source.is_users or names.has_owner(name)):
            self._waiting.append((assignment, source, number))
            return
        value = values.from_statement(assignment.value, skip_unknown=True)
        self.table.add(key_of(name), value, assignment.origin, source, number)

    @staticmethod
    def _is_chosen(binding: Binding) -> bool:
        return not (binding.source.is_default or binding.source.is_received)

    def _is_superseded(self, binding: Binding, saved_text: str) -> bool:
        presets, earlier = binding.source.presets, saved.presets(saved_text)
        return bool(presets) and (earlier is None or not earlier.isdisjoint(presets))


@contextlib.contextmanager
def run_bindings(aliases: Mapping[str, str]) -> Iterator[Bindings]:
    """Starts from gin's present state and restores it after, so a notebook cell can run twice."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(gin_internals.starting_from(gin_internals.BOUND))
        stack.enter_context(gin_internals.inside_a_run())
        bindings = Bindings(aliases, stack)
        try:
            yield bindings
        except ConfigError as error:
            raise bindings.explain(error).with_traceback(error.__traceback__) from error.__cause__


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Puts the place of a statement before any refusal of it."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{origin}: {error}. Install it, or put it on PYTHONPATH.") from error
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from error


def _used() -> list[tuple[Key, Any]]:
    return [
        ((scope, selector, argument), value)
        for (scope, selector), arguments in gin_internals.USED.items()
        for argument, value in arguments.items()
    ]
