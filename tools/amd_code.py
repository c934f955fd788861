"""Reads AMD code objects: each kernel's resources, its loops, and what their instructions cost."""

import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import networkx

_LDS_BYTES, _SIMDS, _MOST_WAVES = 64 << 10, 4, 8  # of a gfx942 compute unit, and for each SIMD
_REGISTERS, _REGISTER_GRANULE = 512, 8
_JUMPS = ("s_branch", "s_endpgm", "s_setpc")
# An access to LDS, which a flat address may be too, and a wait for all of those.
_LDS_ACCESS = re.compile(r"ds_(?!b?permute|swizzle)|flat_")
_LDS_WAIT = re.compile(r"s_waitcnt .*lgkmcnt\(0\)|s_wait_(dscnt 0x0|\w+cnt_dscnt 0x(\w*0)?0)$")
_KERNEL_NAME = re.compile(r"\b\w+_kernel\b")
_BARRIER = re.compile(r"s_barrier($|_signal)")


def output(*command: str | Path) -> str:
    """What a program prints."""
    return subprocess.check_output(command, text=True)


@dataclass(frozen=True)
class Code:
    """Instructions in an order in which they can run: a whole kernel, or one of its loops."""

    instructions: Sequence[str]

    def count(self, pattern: str) -> int:
        """How many instructions start with `pattern`."""
        return len(re.findall(f"^(?:{pattern})", self._text, re.MULTILINE))

    @cached_property
    def _text(self) -> str:
        return "\n".join(self.instructions)

    @property
    def products(self) -> int:
        """The matrix instructions."""
        return self.count("v_mfma|v_wmma")

    @property
    def vector_instructions(self) -> int:
        """All that a wave issues to its vector units and to memory, but for matrix instructions."""
        return self.count("v_|ds_|global_|flat_|buffer_") - self.products

    @property
    def scalar_spills(self) -> int:
        """The moves of spilled SGPRs, which live in fixed lanes of a VGPR."""
        return self.count(r"v_(read|write)lane_b32 \w+, \w+, \d")

    @cached_property
    def _batches(self) -> list[list[str]]:
        """Runs of global loads that are in flight together, with the products among them."""
        batches: list[list[str]] = []
        in_flight = 0
        for text in self.instructions:
            if text.startswith(("global_load", "flat_load")):
                if in_flight == 0:
                    batches.append([])
                batches[-1].append(text)
                in_flight += 1
            elif in_flight and text.startswith("v_mfma"):
                batches[-1].append(text)
            elif in_flight and (left := re.match(r"s_waitcnt.*vmcnt\((\d+)\)", text)):
                in_flight = min(in_flight, int(left[1]))
        return batches

    @property
    def loads_for_each_wait(self) -> float:
        """How many global loads are in flight together, in the mean."""
        return self.count("(global|flat)_load") / max(len(self._batches), 1)

    @property
    def products_during_loads(self) -> int:
        """The matrix instructions that run while a global load is in flight."""
        return sum(Code(batch).products for batch in self._batches)

    @property
    def lone_wide_loads(self) -> int:
        """The 16-byte global loads that are waited for alone."""
        loads = ([text for text in batch if "load" in text] for batch in self._batches)
        return sum(len(each) == 1 and "dwordx4" in each[0] for each in loads)


def _with_far_targets(
    lines: Sequence[tuple[str, str, str]], start: int
) -> Iterator[tuple[str, str, str]]:
    """A far jump reads the program counter, adds its distance to it, and sets it again."""
    counter = distance = 0
    for text, address, target in lines:
        if text.startswith("s_getpc"):
            counter = int(address, 16) + 4
        elif added := re.fullmatch(r"s_add_(?:co_)?u32 \w+, \w+, (0x\w+|-?\d+)", text):
            distance = int(added[1], 0)
        elif text.startswith("s_setpc"):
            target = f"{(counter + distance - start) % 2**32:x}"
        yield text, address, target


@dataclass(frozen=True)
class Kernel:
    """One kernel of a code object."""

    source: Path
    name: str
    fields: dict[str, str]  # its metadata
    disassembly: str

    @cached_property
    def _flow(self) -> "networkx.DiGraph[int]":
        """The basic blocks under their offsets, with the instructions of each as its `code`."""
        pattern = r"^\s+(.*?)\s*// (\w+):[^<\n]*(?:<\w+\+0x(\w+)>)?"
        lines = re.findall(pattern, self.disassembly, re.MULTILINE)
        start = int(lines[0][1], 16)
        lines = list(_with_far_targets(lines, start))
        targets = {int(target, 16) for _, _, target in lines if target}
        flow: networkx.DiGraph[int] = networkx.DiGraph()
        block, last = 0, "s_branch"
        for text, address, target in lines:
            offset = int(address, 16) - start
            if offset in targets or last.startswith((*_JUMPS, "s_cbranch")):
                flow.add_node(offset, code=[])
                if not last.startswith(_JUMPS):
                    flow.add_edge(block, offset)
                block = offset
            flow.nodes[block]["code"].append(last := text)
            if target:
                flow.add_edge(block, int(target, 16))
        return flow

    def _in_order(self, flow: "networkx.DiGraph[int]", first: int) -> Code:
        """The compiler may place a block anywhere, so this takes them in reverse postorder."""
        order = reversed(list(networkx.dfs_postorder_nodes(flow, first)))
        return Code([text for block in order for text in flow.nodes[block]["code"]])

    @cached_property
    def code(self) -> Code:
        """All of its instructions."""
        return self._in_order(self._flow, 0)

    def _loops(self, flow: "networkx.DiGraph[int]") -> Iterator[tuple[Code, bool]]:
        """Each loop after those within it, and whether it has none. It starts at its header."""
        for members in networkx.strongly_connected_components(flow):
            if not any(members.intersection(flow.successors(block)) for block in members):
                continue
            header = min(b for b in members if not members.issuperset(self._flow.predecessors(b)))
            body = flow.subgraph(members).copy()
            body.remove_edges_from(list(body.in_edges(header)))
            inner = list(self._loops(body))
            yield from inner
            yield self._in_order(body, header), not inner

    @property
    def uses_scratch(self) -> bool:
        """By the machine code: a kernel may reserve a few bytes of scratch and never touch them."""
        return bool(re.search(r"(scratch|buffer)_(load|store)", self.disassembly))

    @property
    def barriers_without_wait(self) -> int:
        """The barriers that a wave can reach, on any path, with an access to LDS under way."""
        found, states = set(), [(0, False)]
        seen = set(states)
        while states:
            block, pending = states.pop()
            for place, text in enumerate(self._flow.nodes[block]["code"]):
                if pending and _BARRIER.match(text):
                    found.add((block, place))
                pending = not _LDS_WAIT.match(text) if pending else bool(_LDS_ACCESS.match(text))
            following = {(successor, pending) for successor in self._flow.successors(block)} - seen
            seen |= following
            states += following
        return len(found)

    @cached_property
    def main_loop(self) -> Code:
        """The loop that does most of the work, or no code if there is none.

        In a matrix kernel that is the innermost loop with both products and a barrier, which is the
        one over K. In any other it is the innermost loop with the most arithmetic on floats.
        """
        loops = list(self._loops(self._flow))
        if self.code.products:
            return next(code for code, _ in loops if code.products and code.count("s_barrier"))
        innermost = (code for code, is_innermost in loops if is_innermost)
        return max(
            innermost,
            key=lambda code: (code.count(r"v_\w+_f(32|64)"), code.vector_instructions),
            default=Code([]),
        )

    def waves_on_a_unit(self, threads: int = 0, dynamic_lds: int = 0) -> int:
        """How many waves fit a gfx942 compute unit. By default a block has its most threads."""
        waves = -(-(threads or int(self.fields["max_flat_workgroup_size"])) // 64)
        registers = -(-int(self.fields["vgpr_count"]) // _REGISTER_GRANULE) * _REGISTER_GRANULE
        blocks = min(_REGISTERS // max(registers, 1), _MOST_WAVES) * _SIMDS // waves
        lds = int(self.fields["group_segment_fixed_size"]) + dynamic_lds
        return waves * min(blocks, _LDS_BYTES // max(lds, 1))


def _short(name: str) -> str:
    name = re.sub(r"^void |\w+::|\(anonymous namespace\)::", "", name).split("(Slice<")[0]
    return re.sub(r", \w*Shape<.*", ">", name)  # a default argument, which explain() leaves out too


def kernels_of(llvm: Path, code_object: Path, sources: Sequence[Path]) -> Iterator[Kernel]:
    """Reads the code object of `sources`, with the tools in the folder `llvm`."""
    homes = {name: path for path in sources for name in _KERNEL_NAME.findall(path.read_text())}
    entries = re.split(r"\n  - ", output(llvm / "llvm-readelf", "--notes", code_object))[1:]
    found = [dict(re.findall(r"^ {0,4}\.(\w+): +(\S+)$", e, re.MULTILINE)) for e in entries]
    kernels = [fields for fields in found if "vgpr_count" in fields]
    names = output(llvm / "llvm-cxxfilt", *(fields["name"] for fields in kernels)).splitlines()
    code = output(llvm / "llvm-objdump", "-d", code_object)
    bodies = dict(re.findall(r"^\w+ <(\w+)>:\n(.*?)(?:\n\n|\Z)", code, re.MULTILINE | re.DOTALL))
    for fields, name in zip(kernels, names, strict=True):
        yield Kernel(
            homes[_KERNEL_NAME.findall(name)[0]], _short(name), fields, bodies[fields["name"]]
        )
