// The reader of SLF lattices, as Python calls it. Its input is whole lines that end in LF.
#include "io/call.h"
#include "io/htk/slf.h"

namespace torchext::io {
namespace {

// False at the end of the file.
bool read_word_lattice(Input& input, SlfParser& parser, const SlfOptions& options) {
  try {
    for (std::string_view line; !(line = input.peek_line()).empty(); input.skip(std::ssize(line))) {
      if (parser.ends_before(line.substr(0, line.size() - (line.ends_with('\n') ? 1 : 0)), options))
        return true;
    }
  } catch (const StreamFailure&) {
    // A lattice that has all its lines still counts. The failure comes up again at the next call.
    if (!parser.has_all_lines()) throw;
  }
  return parser.finish(options);
}

// Gives nothing at the end of the file, and after a fault only the lattice's UTTERANCE=.
const Offer kSlf("slf", [](Call& call) {
  auto& parser = call.state<SlfParser>();
  const SlfOptions options{call.number("frame_shift").value_or(SlfOptions().frame_shift),
                           call.flag("words_on_start")};
  try {
    if (!read_word_lattice(call.input(), parser, options)) return;
  } catch (const std::exception&) {
    call.input().blame({.byte = call.input().position(), .line = parser.fault_line()});
    call.give_text("utterance", parser.utterance());
    throw;
  }
  SlfLattice& lattice = parser.lattice();
  call.give_text("symbols", lattice.symbols);
  call.give_text("model_names", lattice.model_names);
  call.give_text("header", lattice.header);
  call.give("first_line", lattice.first_line);
  call.give("num_states", lattice.num_states);
  call.give("num_frames", lattice.num_frames);
  call.give("bare_edge", lattice.bare_edge);
  call.give("sources", lattice.sources);
  call.give("targets", lattice.targets);
  call.give("words", lattice.words);
  call.give("unit_ends", lattice.unit_ends);
  call.give("unit_models", lattice.unit_models);
  call.give("unit_frames", lattice.unit_frames);
  call.give("graph_scores", lattice.graph_scores);
  call.give("acoustic_scores", lattice.acoustic_scores);
  call.give("pronunciation_scores", lattice.pronunciation_scores);
  call.give("lines", lattice.lines);
});

}  // namespace
}  // namespace torchext::io
