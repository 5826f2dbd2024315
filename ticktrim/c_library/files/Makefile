# Any build needs only the header, one of the two libraries, and libm. model.program is read at run time.
#
# CMake:  target_include_directories(strategy PRIVATE DIR)
#         target_link_libraries(strategy PRIVATE DIR/libticktrim.a m)
# Cargo:  println!("cargo:rustc-link-search=native=DIR");    in build.rs
#         println!("cargo:rustc-link-lib=static=ticktrim");

TOOL_PREFIX = @TOOL_PREFIX@
ifeq ($(origin CC),default)
CC = $(if $(TOOL_PREFIX),$(TOOL_PREFIX)gcc,cc)
endif
CFLAGS ?= -O2 -Wall -Wextra

example: example.c ticktrim.h libticktrim.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ example.c libticktrim.a -lm

# The same, with the shared library, which it looks for in its own folder.
example-shared: example.c ticktrim.h libticktrim.so
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ example.c -L. -lticktrim -Wl,-rpath,'$$ORIGIN'

clean:
	rm -f example example-shared

.PHONY: clean
