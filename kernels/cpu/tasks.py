"""The compiled loop in which threads claim and run a program's tasks.

They share a *board*, which counts the open stage's tasks that are unclaimed and those that are unfinished. Whoever
finishes the last one opens the next stage. So threads wait for tasks and never for each other: one that the system has
put aside delays the rest only while it holds a task. A thread reads the program only while it holds one, too, so the
program can be freed as soon as it is done.
"""

from llvmlite import ir
from numba import types

from rwkv7.kernels.cpu.arguments import Record
from rwkv7.kernels.cpu.compiler import Function, inline
from rwkv7.kernels.cpu.pointers import Pointer
from rwkv7.kernels.cpu.simd import I32, call, operation
from rwkv7.kernels.cpu.target import IS_ARM, IS_X86

TASK = Record(part=types.int64, first_row=types.int64, end_row=types.int64, scratch=Pointer(types.float32))
SCRATCH_FLOATS = 2**17  # that a task may use as it likes

# A program is a table of launches, and then a zero. These are a launch's words.
_CODE, _PARTS, _BLOCK_ROWS, _ENDS_STAGE, _SIZE, _ARGUMENTS = range(6)

# The board's words. Those that change at different times are 128 bytes apart, as cache lines are fetched in pairs.
_UNCLAIMED, _STAGE, _NEXT_STAGE, _TASKS = range(4)
_UNFINISHED = 16
_RUNNING, _TABLE, _ROWS, _THREADS = range(32, 36)
BOARD_WORDS = 48

# How long a thread spins before it sleeps. A spin takes some 25 ns.
_SPINS_FOR_A_STAGE = 4_000  # any longer, and the thread that holds a task probably needs this core
_SPINS_FOR_A_PROGRAM = 40_000  # enough for the Python between two steps


def table_entry(code: int, parts: int, block_rows: int, arguments: list[int], *, ends_stage: bool) -> list[int]:
    return [code, parts, block_rows, ends_stage, _ARGUMENTS + len(arguments), *arguments]


def _start_program(board, table, rows, threads):
    board[_TABLE], board[_ROWS], board[_THREADS], board[_RUNNING] = table, rows, threads, 1
    _open_stage(board, 0)


def _run_tasks(board, rank, scratch):
    """Work until there has long been nothing to do, and return whether the program still needs this thread.

    The thread of rank 0 started it, and returns as soon as it is done.
    """
    spins = 0
    while True:
        unclaimed = _read(board + _UNCLAIMED)
        threads = board[_THREADS]
        if unclaimed > 0 and rank < threads:
            # Long runs of tasks read memory in order. They shorten toward the end, so that all finish together.
            _claim_and_run(board, max(unclaimed // (2 * threads), 1), scratch)
            spins = 0
            continue
        needed = _read(board + _RUNNING) if rank < threads else 0
        patience = _SPINS_FOR_A_STAGE if needed else _SPINS_FOR_A_PROGRAM
        if spins > patience or (rank == 0 and not needed):
            return needed
        spins += 1
        _pause()


_BOARD, _WORD = Pointer(types.int64), types.int64
START_PROGRAM = Function(_start_program, (_BOARD, _WORD, _WORD, _WORD))
RUN_TASKS = Function(_run_tasks, (_BOARD, _WORD, _WORD))


@inline
def _claim_and_run(board, share, scratch):
    unclaimed = _add(board + _UNCLAIMED, -share)
    if unclaimed <= 0:  # others were quicker
        return
    count, rows = min(share, unclaimed), board[_ROWS]
    launch, task = _words_at(board[_TABLE]) + board[_STAGE], board[_TASKS] - unclaimed
    for _ in range(count):
        while task >= _task_count(launch, rows):
            task -= _task_count(launch, rows)
            launch += launch[_SIZE]
        first_row = task // launch[_PARTS] * launch[_BLOCK_ROWS]
        end_row = min(first_row + launch[_BLOCK_ROWS], rows)
        _call_kernel(launch[_CODE], (task % launch[_PARTS], first_row, end_row, scratch), launch + _ARGUMENTS)
        task += 1
    if _add(board + _UNFINISHED, -count) == count:
        _open_stage(board, board[_NEXT_STAGE])


@inline
def _open_stage(board, start):
    table = _words_at(board[_TABLE])
    if not table[start + _CODE]:
        _write(board + _RUNNING, 0)
        return
    end, tasks, complete = start, 0, False
    while not complete:
        tasks += _task_count(table + end, board[_ROWS])
        complete = table[end + _ENDS_STAGE] != 0
        end += table[end + _SIZE]
    board[_STAGE], board[_NEXT_STAGE], board[_TASKS], board[_UNFINISHED] = start, end, tasks, tasks
    _write(board + _UNCLAIMED, tasks)


@inline
def _task_count(launch, rows):
    return launch[_PARTS] * ((rows + launch[_BLOCK_ROWS] - 1) // launch[_BLOCK_ROWS])


@operation
def _words_at(_, address):
    def codegen(context, builder, signature, operands):
        return builder.inttoptr(operands[0], context.get_value_type(_BOARD))

    return _BOARD(_WORD), codegen


@operation
def _call_kernel(_, code, task, arguments):
    def codegen(context, builder, signature, operands):
        words = operands[2].type
        with builder.goto_entry_block():
            task_words = builder.alloca(operands[1].type)
            result, exception = builder.alloca(words.pointee), builder.alloca(words.pointee)
        builder.store(operands[1], task_words)
        kernel = builder.inttoptr(operands[0], ir.FunctionType(I32, [words] * 4).as_pointer())
        builder.call(kernel, [result, exception, builder.bitcast(task_words, words), operands[2]])

    return types.void(code, types.UniTuple(_WORD, len(TASK.fields)), arguments), codegen


# A thread that reads what another wrote or added also sees all that the other had stored before.


@operation
def _read(_, word):
    def codegen(context, builder, signature, operands):
        return builder.load_atomic(operands[0], "acquire", align=8)

    return _WORD(word), codegen


@operation
def _write(_, word, value):
    def codegen(context, builder, signature, operands):
        builder.store_atomic(operands[1], operands[0], "release", align=8)

    return types.void(word, _WORD), codegen


@operation
def _add(_, word, amount):
    """Add to the word, and return what it was."""

    def codegen(context, builder, signature, operands):
        return builder.atomic_rmw("add", *operands, "acq_rel")

    return _WORD(word, _WORD), codegen


@operation
def _pause(_):
    """Tell the processor that this thread spins."""

    def codegen(context, builder, signature, operands):
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:
            call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # `yield` takes no time on most cores

    return types.void(), codegen
