// The line that paged attention shares out, with no plan. Items lie on it by request, then cache
// head, then block of rows. An item takes a fixed cost and then the cost of each tile that its rows
// can see, so a prefill is shared as evenly as a decode. A tile belongs to the part where it
// starts, and so does a piece of a batch-invariant call.
//
// The cache heads may be divided into bands, each with an equal stretch of the line and of the
// parts. The parts of all bands then read the same tokens at the same time.
//
// Where items are few, PartFinder may give each a line of its own.
#pragma once

#include <algorithm>

#include "common/cost_line.cuh"
#include "common/items.cuh"
#include "common/pieces.cuh"
#include "paged/batch.cuh"

namespace fmla {

// The items of a request with so many tokens find each other's in L2 only if they keep in step.
constexpr int kLongTokens = 8192;

struct Price {
  int item;
  Divisor tile;  // at most 31
  int most_whole = 0;

  // Whether an item whose tiles cost so much is not worth splitting. The smaller the share, the
  // more processors would wait for it.
  constexpr bool keeps_whole(int64_t tiles_cost, int64_t share) const {
    return tiles_cost <= most_whole && tiles_cost <= share;
  }
};

// How a kernel cuts up requests, and what it pays. It has only ints, so its bytes can be compared.
struct Tiling {
  int tile_bits;            // a tile has 2^tile_bits tokens, which the heads of its item share
  int row_bits;             // an item has at most 2^row_bits rows of a head
  int few_rows;             // a request with at most so many rows for each cache head ...
  int head_bits;            // ... has 2^head_bits cache heads in an item
  Price few, many;          // by a request's rows
  int least_share;          // at least any price of a tile
  int pair_rows = 0;        // one with more rows, but at most so many, has two in an item
  int tries_apart = false;  // to give each item parts of its own; not with a cutting
  int bands = 1;            // divides the sets of heads of any request; 1 with a cutting
  int some_rows = 0;        // a request with more than few rows, but at most so many ...
  Price some = many;        // ... has a price of its own
  int least_last = 0;       // rows of the last of a long request's items, taken from the one before
  int dealt_parts = 0;      // if not 0, there is no line: so many parts are dealt whole items

  // Of a request with so many rows for each cache head.
  constexpr const Price& price_of(int rows) const {
    return rows <= few_rows ? few : rows <= some_rows ? some : many;
  }
  constexpr int blocks_of(int rows) const { return ((rows - 1) >> row_bits) + 1; }
  constexpr int head_bits_of(int rows) const {
    return rows <= few_rows ? head_bits : rows <= pair_rows;
  }

  int most_indices(int rows) const {
    const int few = (rows < few_rows ? rows : few_rows) << head_bits;
    const int many = rows < 1 << row_bits ? rows : 1 << row_bits;
    return std::max({few, many, rows > few_rows ? 2 * std::min(rows, pair_rows) : 0});
  }
};

// The tiles of one item that one part takes. Tile t begins at token t << token_bits.
struct Piece {
  Item item;
  int rotation;  // so many of its first tiles may be taken last
  Sequence sequence;
  Span seen, seen_by_all;  // by the item's rows
  int token_bits;
  int begin_tile, end_tile;
  int slot;  // of the partial result, or Partials::kWhole
};

// A part of the line, and the item in which it begins.
struct PartStart {
  int64_t share, position;
  int request, head, first_row;
  int first_head;     // of its band
  bool alone;         // the part has no other item
  Sequence sequence;  // unless the part lies past the last request
};

struct Work {
  Batch batch;
  Tiling tiling;
  ItemResults results;
  Divisor by_parts;  // of a band
  int band_heads;

  Work(const PagedAttentionParams& p, const Tiling& cut, int parts)
      : batch(p),
        tiling(cut),
        results(p, parts - parts % cut.bands, cut.most_indices(p.q.queries * p.q.group)),
        by_parts(parts / cut.bands),
        band_heads(p.q.cache_heads / cut.bands) {}

  FMLA_DEVICE bool has_few_rows(const Request& request) const {
    return request.queries * results.group.value <= tiling.few_rows;
  }

  FMLA_DEVICE int head_bits_of(const Sequence& s) const { return tiling.head_bits_of(rows_of(s)); }
  FMLA_DEVICE const Price& price_of(const Sequence& s) const { return tiling.price_of(rows_of(s)); }

  // Calls visit(piece) for each piece of a part in turn. It ends early unless `may_go_on()`, which
  // it asks before it visits or reads anything.
  template <class Visit, class Gate>
  FMLA_DEVICE void walk(int part, const PartStart& start, Visit visit, Gate may_go_on) const {
    int64_t at = start.position - part * start.share;  // from the part's beginning
    int head = start.head, row = start.first_row;
    for (int request = start.request; request < batch.requests && at < start.share; ++request) {
      if (request > start.request && !may_go_on()) return;
      const Sequence sequence = request > start.request ? batch.sequence(request) : start.sequence;
      for (; head < start.first_head + band_heads && at < start.share;
           head += 1 << head_bits_of(sequence)) {
        // An item in fixed pieces takes a turn for each, so that little is kept across a visit.
        for (int rank = 0; row < rows_of(sequence) && at < start.share;) {
          Piece piece = whole_item(sequence, head, row);
          const Price& price = price_of(sequence);
          const int tiles = piece.end_tile - piece.begin_tile;
          const int64_t origin = at + price.item, after = origin + tiles * price.tile.value;
          const auto [first, end] = tiles_within(start.share, origin, tiles, price.tile);
          bool taken = first < end;
          if (results.cutting.most || !results.records ||
              price.keeps_whole(after - origin, start.share)) {
            const int slots = (request * results.q.cache_heads + head) * results.cutting.most;
            taken = take_cut(piece, {first, end}, slots, rank);
          } else if (end - first < tiles) {
            piece.end_tile = piece.begin_tile + end, piece.begin_tile += first;
            piece.slot = Partials::slot(part, first == 0);
          }
          if (rank == 0) at = start.alone ? start.share : after, row += 1 << tiling.row_bits;
          if (taken && !may_go_on()) return;
          if (taken) visit(piece);
        }
        row = 0;
      }
      head = start.first_head;
    }
  }

  // The part's tiles of the item that it begins in, as far as a hint needs them. It reads nothing.
  FMLA_DEVICE Piece likely_first_piece(int part, const PartStart& start) const {
    Piece piece = whole_item(start.sequence, start.head, start.first_row);
    const Price& price = price_of(start.sequence);
    const int tiles = piece.end_tile - piece.begin_tile;
    const int64_t origin = start.position - part * start.share + price.item;
    const auto [first, end] = tiles_within(start.share, origin, tiles, price.tile);
    piece.end_tile = piece.begin_tile + end, piece.begin_tile += first;
    return piece;
  }

  // Tells the combine about the item that a part begins in the middle of. One thread calls it.
  FMLA_DEVICE void record_split(int part, const PartStart& start) const {
    if (!results.records || results.cutting.most) return;
    results.records[part].splits = 1;
    if (start.request == batch.requests) return;
    const Piece whole = whole_item(start.sequence, start.head, start.first_row);
    const Price& price = price_of(start.sequence);
    const int tiles = whole.end_tile - whole.begin_tile, cost = price.tile.value;
    // From the part's beginning to where the item's first and last tile start.
    const int64_t first = start.position - part * start.share + price.item;
    const int64_t last = first + (tiles - 1) * cost;
    if (first >= 0 || last < 0 || price.keeps_whole(tiles * cost, start.share)) return;
    const uint64_t share = start.share;
    const int earlier = (-first - 1) / share + 1, later = last / share;
    results.records[part] = {whole.item, part - earlier, earlier + 1 + later};
  }

  FMLA_DEVICE int rows_of(const Sequence& s) const {
    return s.request.queries * results.group.value;
  }

  FMLA_DEVICE int cost_of(const Sequence& s, int block) const {
    const Piece whole = whole_item(s, 0, block << tiling.row_bits);
    const Price& price = price_of(s);
    return price.item + (whole.end_tile - whole.begin_tile) * price.tile.value;
  }

  // Whether other blocks of rows will want the same tokens.
  FMLA_DEVICE bool shares_tokens(const Item& item) const {
    return item.rows < item.request.queries * results.group.value;
  }

  // An item that sees nothing has one tile, with no token in it, so that some part writes it.
  // `block_row` is a multiple of 2^row_bits.
  FMLA_DEVICE Piece whole_item(const Sequence& s, int head, int block_row) const {
    const int all = rows_of(s), after = block_row + (1 << tiling.row_bits);
    const int latest = max(all - (s.keys >= kLongTokens ? tiling.least_last : 0), 0);
    const int first_row = min(block_row, latest);
    const int rows = (after < all ? min(after, latest) : all) - first_row;
    const int first = results.group.quotient(first_row);
    const int last = results.group.quotient(first_row + rows - 1);
    const int head_bits = head_bits_of(s), bits = tiling.tile_bits - head_bits;
    const Span seen = batch.seen(s, first, last);
    return {{s.request, head, head_bits, first_row, rows},
            0,
            s,
            seen,
            batch.seen(s, last, first),
            bits,
            seen.begin >> bits,
            (max(seen.end - 1, seen.begin) >> bits) + 1,
            Partials::kWhole};
  }

  // The pieces of a whole item of a call that may not split it freely.
  FMLA_DEVICE int cut_count(const Piece& whole) const {
    if (!results.cutting.most || rows_of(whole.sequence) > ItemResults::kMostCutRows) return 1;
    return pieces_of(results.cutting, tiles_of(whole.seen.end - whole.seen.begin));
  }

  FMLA_DEVICE void record_cuts(int request) const {
    const Sequence s = batch.sequence(request);
    Piece whole = whole_item(s, 0, 0);
    const int pieces = rows_of(s) ? cut_count(whole) : 1;
    for (int& head = whole.item.first_head; head < results.q.cache_heads; ++head) {
      const int index = request * results.q.cache_heads + head;
      results.records[index] = {whole.item, index * results.cutting.most, pieces};
    }
  }

 private:
  // Narrows a whole item to its first fixed piece, from `rank` on, that begins among the tiles
  // `owned`. Returns whether there is one, and leaves in `rank` the next to try, or 0 if none.
  FMLA_DEVICE bool take_cut(Piece& piece, Span owned, int first_slot, int& rank) const {
    const int pieces = cut_count(piece), tiles = piece.end_tile - piece.begin_tile;
    int begin = first_tile_of(rank, pieces, tiles);
    while (begin < owned.begin) begin = first_tile_of(++rank, pieces, tiles);
    const int end = first_tile_of(rank + 1, pieces, tiles);
    piece.end_tile = piece.begin_tile + end, piece.begin_tile += begin;
    if (pieces > 1) piece.slot = first_slot + rank;
    rank = end < owned.end ? rank + 1 : 0;
    return begin < owned.end;
  }

  // Those of an item's tiles that start in a part. The first starts `origin` after the part does.
  static FMLA_DEVICE Span tiles_within(int64_t share, int64_t origin, int tiles,
                                       const Divisor& cost) {
    return {tiles_before(-origin, tiles, cost), tiles_before(share - origin, tiles, cost)};
  }

  // How many of an item's tiles start less than `distance` after its first.
  static FMLA_DEVICE int tiles_before(int64_t distance, int tiles, const Divisor& cost) {
    const int within = min(max(distance, int64_t{0}), int64_t{tiles * cost.value});
    return cost.quotient(within + cost.value - 1);
  }
};

}  // namespace fmla
