#include <algorithm>

#include "parallel/log_sum_exp.h"
#include "transducer/rows.h"
#include "transducer/sweep.h"

namespace torchext::transducer {
namespace {

template <class Real>
const Real* read_row(Line<Real>& line, const Rows& rows, const Rows::Place& place, int32_t width) {
  return line.read({rows.data, rows.dtype}, place.offset, rows.strides[3], width);
}

}  // namespace

void run_sweep(const Sweep& sweep, Queue queue) {
  const auto walk = [&]<class Real>(int64_t task) {
    const auto item = static_cast<int32_t>(task / sweep.directions());
    const bool backward = task % sweep.directions() == 1;
    const Lengths lengths = sweep.lattices.lengths[item];
    for (int32_t t = 0; t < lengths.frames; ++t) {
      for (int32_t u = 0; u <= lengths.labels; ++u) {
        const Spot spot = Sweep::reached(lengths, backward, {item, t, u});
        sweep.value(backward, spot) = sweep.sum_at<Real>(lengths, backward, spot);
      }
    }
    if (!backward) sweep.finish<Real>(lengths, item);
  };
  for_each_task(
      [&](int64_t task) {
        sweep.lattices.float64 ? walk.operator()<double>(task) : walk.operator()<float>(task);
      },
      int64_t{sweep.lattices.items} * sweep.directions(), queue);
}

void summarise(const Lattices& lattices, const Rows& rows, Queue /*queue*/) {
  dispatch_wide(rows.dtype, [&]<class Real>() {
    parallel_lines(rows.count, lattices.classes(), [&](int64_t begin, int64_t end) {
      Line<Real> line;
      for (int64_t row = begin; row < end; ++row) {
        const Rows::Place place = rows.place(lattices, row);
        if (place.node < 0 || !lattices.lengths[place.spot.item].has(place.spot)) continue;
        const Real* logits = read_row(line, rows, place, lattices.classes());
        const auto softmax = line_softmax(logits, lattices.normalise ? lattices.tokens : 0);
        lattices.node<Real>(place.node) = {softmax.peak, softmax.sum, logits[lattices.blank],
                                           logits[lattices.label(place.spot)]};
        std::copy_n(logits + lattices.tokens, lattices.duration_count,
                    lattices.durations_of<Real>(place.node));
      }
    });
  });
}

void differentiate(const Lattices& lattices, const Rows& rows, const GradientRows& out, Queue /*queue*/) {
  dispatch_wide(rows.dtype, [&]<class Real>() {
    parallel_lines(rows.count, out.width, [&](int64_t begin, int64_t end) {
      const bool direct = out.dtype == dtype_of<Real>();
      const int32_t tokens = lattices.tokens;
      Line<Real> line;
      Line<Real> unrounded;
      for (int64_t row = begin; row < end; ++row) {
        const Rows::Place place = rows.place(lattices, row);
        const RowGradient<Real> gradient(lattices, place, out);
        Real* to = direct ? static_cast<Real*>(out.data) + (row * out.width) : unrounded.room(out.width);
        const Real* logits = gradient.has_softmax() ? read_row(line, rows, place, tokens) : nullptr;
        if (logits == nullptr) {
          std::fill_n(to, tokens, Real{0});
        } else {
          for (int32_t k = 0; k < tokens; ++k) to[k] = gradient.plain(logits[k]);
        }
        if (gradient.has_mass()) {
          for (const int32_t k : {lattices.blank, gradient.label}) {
            to[k] = gradient.special(lattices, k, logits == nullptr ? 0 : logits[k]);
          }
        }
        for (int32_t k = tokens; k < out.width; ++k) to[k] = gradient.extra(lattices, place.node, k);
        if (!direct) narrow(to, out.width, {out.data, out.dtype}, row * out.width);
      }
    });
  });
}

}  // namespace torchext::transducer
