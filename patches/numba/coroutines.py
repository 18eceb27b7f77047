"""Makes each thread of a kernel that waits an LLVM coroutine, so that a barrier costs a return and a call."""

from __future__ import annotations

import re
from typing import Any

import llvmlite.binding as llvm

from devshim.core.logging import located
from devshim.errors import DevshimError

# start(arguments, frame) runs THREAD(arguments) up to its first suspend(), and resume(frame) up to its next one.
# Given no frame, `start` only returns the size that one needs.
START, RESUME, SUSPEND, THREAD = "devshim.start", "devshim.resume", "devshim.suspend", "devshim.thread"
_END_RESULT = "void" if llvm.llvm_version_info >= (22,) else "i1"
_END_TYPE, _END_TOKEN = (", token", ", token none") if llvm.llvm_version_info >= (18,) else ("", "")
MODULE = f"""
declare token @llvm.coro.id(i32, i8*, i8*, i8*)
declare i64 @llvm.coro.size.i64()
declare i8* @llvm.coro.begin(token, i8*)
declare i8 @llvm.coro.suspend(token, i1)
declare {_END_RESULT} @llvm.coro.end(i8*, i1{_END_TYPE})
declare void @llvm.coro.resume(i8*)
declare void @devshim.leave()
declare void @{THREAD}(i64*)

define i64 @{START}(i64* %arguments, i8* %frame) noinline presplitcoroutine {{
  %id = call token @llvm.coro.id(i32 0, i8* null, i8* null, i8* null)
  %size = call i64 @llvm.coro.size.i64()
  %is_asking = icmp eq i8* %frame, null
  br i1 %is_asking, label %answer, label %begin
answer:
  ret i64 %size
begin:
  %handle = call i8* @llvm.coro.begin(token %id, i8* %frame)
  call void @{THREAD}(i64* %arguments)
  br label %devshim.end
devshim.end:
  call {_END_RESULT} @llvm.coro.end(i8* %handle, i1 false{_END_TOKEN})
  ; Unless the handle is returned, LLVM takes the frame for unused.
  %address = ptrtoint i8* %handle to i64
  ret i64 %address
}}

define void @{RESUME}(i8* %frame) {{
  call void @llvm.coro.resume(i8* %frame)
  ret void
}}

define void @{SUSPEND}() {{
  %way = call i8 @llvm.coro.suspend(token none, i1 false)
  switch i8 %way, label %leave [i8 0, label %resumed]
leave:
  call void @devshim.leave()
  unreachable
resumed:
  ret void
}}
"""
_LEAVING = re.compile(r"call void @devshim\.leave\(\).*\n\s*unreachable.*")
_DEFINITION = re.compile(r'^define [^@\n]*@"?([^"(]+)"?\(.*\)(?: \w*unnamed_addr)?', re.MULTILINE)
_START_FUNCTION = re.compile(rf"^define [^\n]*@{re.escape(START)}\(.*?^}}", re.MULTILINE | re.DOTALL)


def inlined(module: Any, passes: Any) -> str:
    """The module's text. Only the coroutine itself can suspend, so all that it calls becomes part of it."""
    kept = {each.name for each in module.functions if b"noinline" in b" ".join(each.attributes)}
    # In the text, because an older llvmlite puts a function's new attribute on its result.
    module = llvm.parse_assembly(
        _DEFINITION.sub(lambda found: found[0] if found[1] in kept else f"{found[0]} alwaysinline", str(module))
    )
    manager, arguments = llvm.create_new_module_pass_manager(), [passes]
    if not hasattr(manager, "add_always_inliner_pass"):
        # numba 0.61 has it only in the older manager.
        manager, arguments = llvm.create_module_pass_manager(), []
    manager.add_always_inliner_pass()
    manager.run(module, *arguments)
    text = _START_FUNCTION.sub(lambda found: _LEAVING.sub("br label %devshim.end", found[0]), str(module))
    if _LEAVING.search(text):
        raise DevshimError(located("this numba kernel has a barrier in a recursive function; make that a loop"))
    return text
