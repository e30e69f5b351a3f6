// The queue from which persistent blocks take their work, and the order of its items.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

// Worker w starts with item w, and takes later ones with TakeIndex.
struct WorkQueue {
  int32_t next, count;
  int32_t slots;      // The slots hold the results of items that were split.
  int32_t front = 0;  // A step that some block has lately taken.
};

// The place of an item among those of `heads` heads with `tiles` tiles each. Heads go in sections,
// and a section goes tile by tile.
inline int PlaceOf(int head, int heads, int tile, int tiles, int section) {
  // The odd section is the first, since the last decides how evenly the work ends.
  const int end = heads - (heads - 1 - head) / section * section;
  const int begin = end > section ? end - section : 0;
  return begin * tiles + tile * (end - begin) + head - begin;
}

struct HeadAndTile {
  int head, tile;
};

// The reverse.
inline HeadAndTile AtPlace(uint32_t place, uint32_t heads, uint32_t tiles, uint32_t section) {
  const uint32_t end = heads - (heads - 1 - place / tiles) / section * section;
  const uint32_t begin = end > section ? end - section : 0, inside = place - begin * tiles;
  return {int(begin + inside % (end - begin)), int(inside / (end - begin))};
}

}  // namespace jax_fattn
