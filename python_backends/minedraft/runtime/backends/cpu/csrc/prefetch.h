// Prefetches a range of memory into the L2, a cache line from each of its pages in turn.
//
// A Xeon's core reads one sequential stream at about 8 GB/s, and eight or more at 13, because the L2's own prefetcher
// follows each page apart.
#pragma once

#include "simd.h"

#define PAGE 4096

typedef struct {
    const char *next, *end;
    long bytes;  // of whole pages
} Prefetcher;

INLINE Prefetcher start_prefetching(const char *start, long bytes) {
    bytes = ROUND_UP(bytes, PAGE);
    return (Prefetcher){start, start + bytes, bytes};
}

// Past the range's last line it repeats earlier ones.
INLINE void prefetch_lines(Prefetcher *p, int lines) {
    for (; lines > 0; lines--) {
        __builtin_prefetch(p->next, 0, 2);
        p->next += PAGE;
        if (p->next >= p->end) p->next -= p->bytes - LINE;
    }
}
