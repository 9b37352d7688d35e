"""This processor, and machine code for it, by way of llvmlite."""

import ctypes
import functools
import hashlib
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from tinygrad_rl.compiler.codegen import cache

#: What a step returns if a NumPy call has raised. ``enter`` returns BEHIND - k if the kth of its
#: expectations fails.
RAISED, BEHIND = -1, -2
#: That of llvmlite 0.45.
_OLDEST_LLVM = (20,)
_HERE = Path(__file__).parent
_FROM_PYTHON = (
    *("PyObject_CallNoArgs", "Py_DecRef", "PyLong_FromLongLong", "PyErr_CheckSignals"),
    *("PyThread_acquire_lock", "PyThread_release_lock"),
)
#: By processor family, the instruction that lets a waiting loop rest for some tens of nanoseconds.
_PAUSES = {"x86_64": "call void @llvm.x86.sse2.pause()"}
_PAUSES |= dict.fromkeys(("aarch64", "arm64"), "call void @llvm.aarch64.isb(i32 15)")


class Processor(NamedTuple):
    """What the generated code is shaped to."""

    name: str
    features: str
    vector_bytes: int
    registers: int


def check() -> None:
    """Raise ImportError if llvmlite is too old, or OSError if code may not be executed."""
    if llvm.llvm_version_info < _OLDEST_LLVM:
        raise ImportError("llvmlite is too old.")
    llvm.check_jit_execution()
    processor()


@functools.cache
def processor() -> Processor:
    """Return this machine's processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in _FROM_PYTHON:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    features = llvm.get_host_cpu_features()
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    is_arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    registers = 32 if is_arm or features.get("avx512f") else 16
    return Processor(llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


def _target() -> Any:
    name, features, *_ = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=name, features=features, opt=2, jit=True)


#: A target grows by most of a megabyte once it has made code, so one makes all of it.
_emitter = functools.cache(_target)


@functools.cache
def _toolchain() -> bytes:
    """Return all that machine code depends on, besides its source."""
    files = ("translation.py", "instructions.py", "math_library.py", "language.py", "machine.py")
    system = (processor(), llvm.llvm_version_info, llvm.get_process_triple())
    return b"".join(
        [
            repr(system).encode(),
            *[next(_HERE.parent.glob(f"*/{name}")).read_bytes() for name in files],
        ]
    )


class Executable:
    """Functions in executable memory, which lasts as long as this object."""

    def __init__(self, source: str, to_assembly: Callable[[str], str]) -> None:
        key = hashlib.sha256(_toolchain() + source.encode()).hexdigest()
        if (code := cache.read(key)) is None:
            target, context = _emitter(), llvm.create_context()
            with llvm.parse_assembly(to_assembly(source), context) as module:
                module.triple, module.data_layout = target.triple, str(target.target_data)
                module.verify()
                code = target.emit_object(module)
            cache.write(key, code)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        """Return where a function is."""
        return self._engine.get_function_address(name)  # type: ignore[no-any-return]


def _translate(source: str) -> str:
    from tinygrad_rl.compiler.codegen.translation import (
        translate,  # not needed where the cache has it
    )

    return translate(source)


@functools.lru_cache(maxsize=256)
def compiled(source: str) -> Executable:
    """Return the code of generated source."""
    return Executable(source, _translate)


def from_template(name: str, **values: object) -> Executable:
    """Return the code of a file of LLVM assembly in this folder."""
    pause = _PAUSES.get(llvm.get_process_triple().split("-")[0], "")
    template = string.Template((_HERE / f"{name}.template").read_text("utf-8"))
    return Executable(template.substitute(values, pause=pause), str)


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80


@functools.cache
def _entry() -> _MethodDefinition:
    code = from_template("entry", header_bytes=object.__basicsize__, raised=RAISED, behind=BEHIND)
    definition = _MethodDefinition(b"enter", code.address("enter"), _METH_FASTCALL, None)
    definition.code = code
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions read it until they die
    return definition


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def entry_for(control: Any) -> Callable[..., int]:
    """Return ``enter`` for a control block. A built-in function costs far less than ctypes."""
    return _new_function(ctypes.addressof(_entry()), control, None)  # type: ignore[no-any-return]
