"""C kernels for float32 on x86 CPUs under Linux. gcc builds them at their first use, once for a machine."""
