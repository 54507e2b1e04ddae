// Assertions that are compiled only with BT_DEBUG, which the sanitized and the emulated builds define.
#pragma once

namespace bt {

// Prints the place and the condition, and aborts. It cannot throw, because kernels run on torch's worker threads.
[[noreturn]] void fail_assertion(const char* file, int line, const char* condition);

}  // namespace bt

#ifdef BT_DEBUG
#define BT_ASSERT(condition) ((condition) ? void() : ::bt::fail_assertion(__FILE__, __LINE__, #condition))
#else
#define BT_ASSERT(condition) void()
#endif
