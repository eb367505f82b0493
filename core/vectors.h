/* Marks a function of plain loops. It is built for each width of vectors, and the loader picks one.
 * All give the same bits, since the compiler may not fuse or reorder arithmetic. */
#ifndef CZ_CORE_VECTORS_H
#define CZ_CORE_VECTORS_H

#if defined(__x86_64__) && __GNUC__ >= 12 && !defined(__clang__)
#define CZ_WITH_WIDEST_VECTORS                                                                     \
    __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define CZ_WITH_WIDEST_VECTORS
#endif

#endif
