#include "kernels.h"

#include "planes.h"
#include "search.h"

namespace narrowcast::grids {
namespace {

constexpr size_t kTile = 16, kVectors = kTile / kLanes;  // blocks that are fitted together: whole super-blocks

// Turns blocks so that each has a lane. `block(lane)` is where that one starts.
template <class Type, int Width, class Block>
INLINE void read_blocks(F32* columns, Block block) {
  for (size_t left = 0; left < Width; left += kLanes) {
    U32 square[kLanes];
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kLanes; ++lane) square[lane] = U32(Type::read(block(lane) + left));
    transpose(square);
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) columns[left + i] = F32(square[i]);
  }
}

// Past the last block, that one is repeated.
template <int Width>
void read_tile(const Weights& weights, size_t first, F32 (&values)[kVectors][Width]) {
  with_dense(weights.type, [&](auto type) {
    using Type = decltype(type);
    const auto* data = static_cast<const typename Type::Stored*>(weights.data);
    for (size_t value = 0; value < kTile * Width; value += 64 / sizeof *data)
      prefetch(data + (first + kTile) * Width + value, 0);
    for (size_t v = 0; v < kVectors; ++v)
      read_blocks<Type, Width>(values[v], [&](size_t lane) INLINED {
        return data + lesser(first + v * kLanes + lane, weights.grid.count - 1) * Width;
      });
  });
}

INLINE void choose_outers(const Plain (&plain)[kVectors], const Search& search, Outers (&outers)[kVectors]) {
  float steps[kTile], depths[kTile];
  for (size_t v = 0; v < kVectors; ++v) store(steps + v * kLanes, plain[v].step), store(depths + v * kLanes, plain[v].depth);
  for (size_t first = 0; search.span && first < kTile; first += search.span) {
    float widest = steps[first], deepest = depths[first];
    for (size_t i = first; i < first + search.span; ++i) {
      widest = __builtin_fabsf(steps[i]) > __builtin_fabsf(widest) ? steps[i] : widest;
      deepest = greater(deepest, depths[i]);
    }
    for (size_t i = first; i < first + search.span; ++i) steps[i] = widest, depths[i] = deepest;
  }
  const float end = search.lowest_scale ? search.lowest_scale : search.highest_scale;
  for (size_t v = 0; v < kVectors; ++v)
    outers[v] = search.span ? Outers{as_scale(load<F32>(steps + v * kLanes) * search.room / end),
                                     as_scale(load<F32>(depths + v * kLanes) * search.room / search.highest_scale)}
                            : Outers{splat(1), splat(1)};
}

template <int Width, bool Minima, bool Weighted, class Codes>
float fit_blocks(const Weights& weights, const Search search, const Codes coder, const float* importance,
                 uint8_t* stream, const Fitted& fitted) {
  const Grid grid = weights.grid;
  F32 largest = {};
  for (size_t first = 0; first < grid.count; first += kTile) {
    F32 values[kVectors][Width];
    Plain plain[kVectors];
    Outers outers[kVectors];
    read_tile<Width>(weights, first, values);
    for (size_t v = 0; v < kVectors; ++v) {
      plain[v] = plain_grid<Width>(values[v], search);
      largest = greater_magnitude(largest, plain[v].size);
    }
    choose_outers(plain, search, outers);

    uint32_t codes[kTile][Width / 4];
    float found[4][kTile];
    for (size_t v = 0; v < kVectors; ++v) {
      F32 shares[Width];
      size_t places[kLanes], place = (first + v * kLanes) % grid.across;
      for (size_t& own : places) own = place, place = place + 1 < grid.across ? place + 1 : 0;
      if constexpr (Weighted)
        read_blocks<Float32, Width>(shares, [&](size_t lane) INLINED { return importance + places[lane] * Width; });

      const Stored best = best_grid<Minima>(plain[v], outers[v], search, [&](const auto& in_steps) INLINED {
        F32 sums[4] = {};
#pragma GCC unroll 32
        for (int i = 0; i < Width; ++i) {
          const F32 units = in_steps(values[v][i]), error = units - coder.nearest(units);
          sums[i % 4] += Weighted ? error * error * shares[i] : error * error;
        }
        return (sums[0] + sums[2]) + (sums[1] + sums[3]);
      });

      const InSteps<Minima> in_steps(best, outers[v]);
      for (int word = 0; word < Width / 4; ++word) {
        U32 four = {};
        for (int i = 0; i < 4; ++i) four |= (coder.code(in_steps(values[v][4 * word + i])) & 0xff) << 8 * i;
        for (size_t lane = 0; lane < kLanes; ++lane) codes[v * kLanes + lane][word] = four[lane];
      }
      const F32 parts[4] = {best.scale, best.minimum, outers[v].scale, outers[v].minimum};
      for (int part = 0; part < 4; ++part) store(found[part] + v * kLanes, parts[part]);
    }

    const size_t count = lesser(kTile, grid.count - first), bits = search.element.bits;
    pack_stream(reinterpret_cast<const uint8_t*>(codes), count * Width, int(bits), stream + first * Width / 8 * bits);
    float* const outputs[4] = {fitted.scales, fitted.minima, fitted.outer_scales, fitted.outer_minima};
    for (int part = 0; part < 4; ++part) std::memcpy(outputs[part] + first, found[part], count * sizeof(float));
  }
  return largest_magnitude(U32(largest));
}

float fit(const Weights& weights, const Search& search, const float* importance, uint8_t* stream, const Fitted& fitted) {
  bool weighted = false;
  for (size_t column = 0; column < weights.grid.across * search.width; ++column) weighted |= importance[column] != 1;
  return with_search(search, [&](auto width, auto minima, auto coder) {
    constexpr int kWidth = decltype(width)::value;
    constexpr bool kMinima = decltype(minima)::value;
    return weighted ? fit_blocks<kWidth, kMinima, true>(weights, search, coder, importance, stream, fitted)
                    : fit_blocks<kWidth, kMinima, false>(weights, search, coder, importance, stream, fitted);
  });
}

// Each lane follows one row. Every trial is rehearsed with its feedback.
template <int Width, bool Minima, class Codes>
void round_strips(const feedback::Panel panel, const Search search, const Codes coder, const Fitted& fitted) {
  for (size_t row = 0; row < panel.rows; row += kLanes) {
    F32 values[feedback::kPanelWidth];
    for (size_t column = 0; column < panel.width; ++column)
      values[column] = load<F32>(panel.values + column * panel.rows + row);
    for (size_t start = 0; start < panel.width; start += Width) {
      const size_t block = start / Width * panel.rows + row;
      const Outers outers{load<F32>(fitted.outer_scales + block), load<F32>(fitted.outer_minima + block)};
      const Plain plain = plain_grid<Width>(values + start, search);
      const Stored best = best_grid<Minima>(plain, outers, search, [&](const auto& in_steps) INLINED {
        F32 units[Width], total = {};
        for (int i = 0; i < Width; ++i) units[i] = in_steps(values[start + i]);
#pragma GCC unroll 32
        for (int i = 0; i < Width; ++i) {
          const F32 error = units[i] - coder.nearest(units[i]);
          const float* spread = panel.spread + (start + i) * panel.width + start;
#pragma GCC unroll 32
          for (int later = i + 1; later < Width; ++later) units[later] -= error * spread[later];
          total += error * error * panel.importance[start + i];
        }
        return total;
      });
      store(fitted.scales + block, best.scale);
      store(fitted.minima + block, best.minimum);

      const InSteps<Minima> in_steps(best, outers);
      for (size_t column = start; column < start + Width; ++column) {
        const F32 units = in_steps(values[column]);
        const F32 error = values[column] - (coder.nearest(units) * in_steps.step - in_steps.minimum);
        const U32 codes = coder.code(units);
        for (int lane = 0; lane < kLanes; ++lane) panel.codes[column * panel.rows + row + lane] = uint8_t(codes[lane]);
        const float* spread = panel.spread + column * panel.width;
        for (size_t later = column + 1; later < panel.width; ++later) values[later] -= error * spread[later];
        store(panel.values + column * panel.rows + row, error);
      }
    }
  }
}

void round_panel(const feedback::Panel& panel, const Search& search, const Fitted& fitted) {
  with_search(search, [&](auto width, auto minima, auto coder) {
    round_strips<decltype(width)::value, decltype(minima)::value>(panel, search, coder, fitted);
  });
}

}  // namespace

const Kernels NARROWCAST_TARGET = {fit, round_panel, to_planes, from_planes};

}  // namespace narrowcast::grids
