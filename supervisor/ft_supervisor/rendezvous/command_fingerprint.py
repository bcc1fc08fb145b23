"""Tells the nodes of one job from those of another, by what they run.

Their commands need not be equal, since each may hold what is the node's own. Times, local paths and the values of
flags such as `--node-rank` are left out. For the rest, a node asks whether its command would be the other's if it had
the other's number and names.

A store has no password, so it gets only a `CommandDigest`. Its hashes are salted, slow and short. Each is of a
whole command, and none includes a value whose flag's name shows it to be a secret.
"""

import contextlib
import hashlib
import itertools
import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from ft_supervisor.config.job_spec import Program
from ft_supervisor.events.redaction import SECRET_NAME

_NUMBERS = ("NODE_RANK", "GROUP_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID", "OMPI_COMM_WORLD_RANK", "RANK")
_OWN_FLAG = re.compile(
    r"(my-|own-|local-)?(node|machine|host|pod|worker|replica)-?(rank|id|idx|index|number|name|ip|addr|address)?"
    r"|(group|local)-(rank|addr|address|ip)|nproc.*|(num-|n-?)?(gpu|device|worker|thread)s(-per-node)?|(gpu|device)-ids"
    r"|(start-|launch-)time|timestamp"
)
_SCRATCH_FLAG = re.compile(
    r"(.*-)?((logs?|logging|cache|tmp|scratch)-?(dir|path|file|folder|root)?|(temp|work|local)-?(dir|path|folder|root))"
)
_OUTPUT_FLAG = re.compile(r"\b(out|outputs?|outdir|save|dump|results?|(checkpoints?|ckpt)-?(dir|folder|root))\b")
_INPUT_FLAG = re.compile(
    r"\b(data(sets?|dir|root)?|corpus|inputs?|(train|val|valid|validation|eval|test)-(file|set))\b"
)
_TIME = re.compile(
    r"(?<!\d)(20\d\d[-_./]?[01]\d[-_./]?[0-3]\d([T_ /-]?\d\d[-:_.]?\d\d([-:_.]?\d\d([.,]\d+)?)?)?"
    r"|\d\d?:\d\d:\d\d(\.\d+)?|(\d\d)?[01]\d[0-3]\d[-_][0-2]\d[0-5]\d(\d\d)?|1[6-9]\d{8}(\d{3}){0,3}(\.\d+)?)(?!\d)"
)
_TOKEN = re.compile(r"""[^\s"',{}\[\]]+""")
_CODE, _CONFIGURATION = (".py",), (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".sh")
_MAX_BYTES, _MAX_ENTRIES, _MAX_GUESSES = 1 << 20, 1000, 32
_SAMPLES, _SAMPLE_BYTES, _DEPTH = 3, 1 << 16, 2  # of the entries in each folder


class CommandDigest(Struct, frozen=True):
    salt: str
    own: list[str]  # the node's address, its long and its short name, and its number
    step: str  # of Slurm
    program: str
    by_name: str
    by_content: str


class _Argument(NamedTuple):
    """An argument in two forms, since nodes may have one file under two paths, or two shards under one name."""

    by_name: str
    by_content: str


_LEFT_OUT = _Argument("", "")


class CommandFingerprint:
    def __init__(self, program: Program, nodes: int, node_rank: int | None, environment: Mapping[str, str]) -> None:
        """It reads the files now, as the launch finds them. `nodes` is the most that the job may have."""
        self.address = ""
        self._digests: dict[str, CommandDigest] = {}
        self._nodes, self._host = nodes, socket.gethostname()
        numbers = [str(node_rank), *(environment.get(each, "") for each in _NUMBERS), *re.findall(r"\d+$", self._short)]
        self._number = next((str(int(each)) for each in numbers if re.fullmatch(r"[0-9]{1,6}", each)), "0")
        step = [environment.get(f"SLURM_{each}", "") for each in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
        tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
        self._step = " ".join(step) if step[1] and tasks != "1" and "SLURM_PTY_PORT" not in environment else ""
        self._program = self._of_program(program)
        self._arguments = list(self._read(program.args, is_in_file=False))

    def digest(self, salt: str) -> CommandDigest:
        """It takes some 50 ms, and so does `difference`."""
        if salt not in self._digests:
            parts = (each and _slow_hash(each, salt) for each in (self._step, f"{self._program}\0", *self._views))
            self._digests[salt] = CommandDigest(salt, self._own, *parts)
        return self._digests[salt]

    def difference(self, other: CommandDigest) -> str | None:
        """Return what shows that the digest is another job's."""
        mine = self.digest(other.salt)
        if mine.step and mine.step == other.step:
            return None
        if mine.program != other.program:
            return "another script, or another version of it"
        if mine.by_name == other.by_name or mine.by_content == other.by_content:
            return None
        for view, theirs in zip(self._views, (other.by_name, other.by_content), strict=True):
            if any(_slow_hash(each, other.salt) == theirs for each in _guesses(view, self._own, other.own)):
                return None
        return "other arguments, or other contents in a file that they name"

    @property
    def _short(self) -> str:
        return self._host.partition(".")[0]

    @property
    def _own(self) -> list[str]:
        return [self.address, self._host, self._short, self._number]

    @property
    def _views(self) -> tuple[str, str]:
        by_name, by_content = ("\0".join(each) for each in zip(_LEFT_OUT, *self._arguments, strict=True))
        return f"{by_name}\0", f"{by_content}\0"

    def _of_program(self, program: Program) -> str:
        target = program.target
        if program.kind == "module":
            return f"{target} {_content(target.replace('.', '/') + '.py')}"
        if program.kind == "executable":
            return self._of_configuration(target).by_name if _is_script(target) else os.path.basename(target)
        return _content(target)

    def _of_configuration(self, path: str) -> _Argument:
        words = self._read(_TOKEN.findall(_start_of(path).decode(errors="replace")), is_in_file=True)
        return _Argument(*(_letter_hash(os.fsencode("\0".join(each))) for each in zip(_LEFT_OUT, *words, strict=True)))

    def _read(self, arguments: Iterable[str], is_in_file: bool) -> Iterator[_Argument]:
        flag = before = ""
        for argument in arguments:
            found = re.fullmatch(r"([-+]*[A-Za-z_][\w.-]*)(?:=(.+)|[=:])|(--?[A-Za-z][\w.-]*)", argument, re.DOTALL)
            if argument in (":", "="):  # after a key in JSON or TOML
                flag = before
            elif found:
                flag = found[1] or found[3]
                yield _Argument(flag, flag)
            if value := (found[2] if found else argument not in (":", "=") and argument):
                yield from self._value(flag.lstrip("-+").lower().replace("_", "-"), value, is_in_file)
                flag = ""
            before = argument

    def _value(self, flag: str, value: str, is_in_file: bool) -> Iterator[_Argument]:
        name, is_number = flag.rpartition(".")[2], re.fullmatch(r"[-+\d.e]+", value)
        # LoRA has a --rank too.
        is_own = _OWN_FLAG.fullmatch(name) or (name == "rank" and value in map(str, range(self._nodes)))
        if is_own or SECRET_NAME.search(name) or (_SCRATCH_FLAG.fullmatch(flag.replace(".", "-")) and not is_number):
            yield _LEFT_OUT
        elif (tokens := _TOKEN.findall(value)) != [value] and not os.path.exists(value):  # JSON, or a shell's command
            yield from self._read(tokens, is_in_file)
        elif _OUTPUT_FLAG.search(flag):
            yield _LEFT_OUT if os.path.isabs(value) else _Argument(*[_TIME.sub("", value)] * 2)
        elif is_in_file and os.path.isabs(value) and _INPUT_FLAG.search(flag):
            yield _Argument(_path_of(value), _content(value))
        elif is_in_file:
            yield (
                _LEFT_OUT
                if os.path.isabs(value) and not os.path.splitext(value)[1]
                else _Argument(*[_name_of(value)] * 2)
            )
        elif os.path.isfile(value) and _is_configuration(flag, value):
            yield _Argument(*[_content(value)] * 2) if value.endswith(_CODE) else self._of_configuration(value)
        elif _INPUT_FLAG.search(flag):
            yield _Argument(_path_of(value), _content(value) or _name_of(value))
        else:
            is_local, is_file = value.startswith(("/", "./", "../", "~/")), os.path.splitext(value)[1]
            name = _path_of(value) if is_file else _name_of(value)
            yield _Argument(name, _content(value) or ("" if is_local else _name_of(value)))


def _is_configuration(flag: str, path: str) -> bool:
    """JSON is as often data or a result, which the job may have written since its first node read it."""
    is_named_so = re.search(r"conf|cfg|param|arg|deepspeed", f"{flag} {os.path.basename(path)}")
    return path.endswith(_CODE + _CONFIGURATION) or (path.endswith(".json") and bool(is_named_so))


def _is_script(path: str) -> bool:
    return "/" in path and _start_of(path).startswith(b"#!")


def _name_of(value: str) -> str:
    if os.path.isabs(value):
        value = "" if os.path.realpath(value) == os.getcwd() else os.path.basename(value.rstrip("/"))
    return _TIME.sub("", value)


def _path_of(value: str) -> str:
    """For an input, whose last part says little: every dataset has a `train.txt`."""
    return _TIME.sub("", os.path.join(value, "").removeprefix(os.path.join(os.getcwd(), "")))


def _start_of(path: str, size: int = _MAX_BYTES) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):  # a pipe would be the script's to read
            with open(path, "rb") as file:
                return file.read(size)
    return b""


def _content(path: str, depth: int = 0) -> str:
    """Return a digest of a file's start, or of a folder's names and its last few entries, or "" if it has none."""
    names: list[str] = []
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        names = [each.name for each in itertools.islice(entries, _MAX_ENTRIES)]
    if len(names) == _MAX_ENTRIES:  # which come first is up to the file system
        return _name_of(path)
    names.sort()
    samples = [_content(os.path.join(path, each), depth + 1) for each in names[-_SAMPLES:] if depth < _DEPTH]
    data = os.fsencode("/".join(names + samples)) or _start_of(path, _SAMPLE_BYTES if depth else _MAX_BYTES)
    return _letter_hash(data) if data else ""


def _letter_hash(data: bytes) -> str:
    """Return a hash with no digit that could be taken for a node's number."""
    return hashlib.sha256(data).hexdigest().translate(str.maketrans("0123456789", "ghijklmnop"))


def _slow_hash(text: str, salt: str) -> str:
    data = text.encode(errors="surrogatepass")
    return hashlib.scrypt(data, salt=salt.encode(errors="replace"), n=1 << 13, r=8, p=1, dklen=4).hex()


def _guesses(text: str, own: Sequence[str], theirs: Sequence[str]) -> Iterator[str]:
    """Yield the text as the other node may have it. `--epochs 1 --seed 1` on node 1 could mean it in either place."""
    swaps = {mine: other for mine, other in zip(own[:-1], theirs[:-1], strict=False) if mine and mine != other}
    patterns = [rf"(?<![^\W_]){re.escape(each)}(?![^\W_])" for each in swaps]
    if theirs and own[-1] != theirs[-1]:
        patterns.append(rf"(?<!\d)(?<!\d\.)0*{own[-1]}(?!\.?\d)")
    parts = re.split(f"({'|'.join(patterns)})", text) if patterns else [text]
    places = range(1, len(parts), 2)
    sizes = sorted(range(len(places) + 1), key=lambda size: min(size, len(places) - size))
    choices = (each for size in sizes for each in itertools.combinations(places, size))
    for chosen in itertools.islice(choices, _MAX_GUESSES):
        guess = list(parts)
        for place in chosen:
            mine = parts[place]
            guess[place] = swaps.get(mine) or theirs[-1].zfill(len(mine) if mine != own[-1] else 0)
        yield "".join(guess)
