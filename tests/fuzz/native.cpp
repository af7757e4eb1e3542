// libFuzzer targets for the C++ parsers. TORCHEXT_FUZZ_TARGET names the one to run.
//
// An input is a plain file. It goes through the C interface as it does from Python, into arrays of exactly
// the reported sizes. It is read whole and in small pieces, and both readings must give the same values or
// message.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "io/exports.h"

namespace torchext::io::fuzz {
namespace {

using Ints = std::vector<int32_t>;

void expect(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

void expect_below(std::span<const int32_t> values, int64_t count, const char* promise) {
  for (const int32_t value : values) expect(value >= 0 && value < count, promise);
}

void expect_ends(std::span<const int32_t> ends, size_t total) {
  int32_t last = 0;
  for (const int32_t end : ends) expect(std::exchange(last, end) <= end, "lists have no negative length");
  expect(static_cast<size_t>(last) == total, "lists cover their array");
}

void expect_scores(std::span<const double> scores) {
  for (const double score : scores) expect(score < HUGE_VAL, "no score is NaN or +infinity");
}

// As many transition-ids as the demo corpus has: phones of three states, each with a loop and a way on.
std::vector<Value> model_arguments() {
  constexpr int32_t kSize = 175;
  static Ints phones(kSize), states(kSize), hmm_states(kSize), next_states(kSize);
  static const std::vector<double> scores(kSize, -1);
  for (int32_t id = 1; id < kSize; ++id) {
    states[id] = (id - 1) / 2;
    phones[id] = (states[id] / 3) + 1;
    hmm_states[id] = states[id] % 3;
    const int32_t onward = hmm_states[id] == 2 ? -1 : hmm_states[id] + 1;
    next_states[id] = id % 2 == 1 ? hmm_states[id] : onward;
  }
  return {{"pdfs", 'i', 0, states.data(), kSize},
          {"phones", 'i', 0, phones.data(), kSize},
          {"states", 'i', 0, states.data(), kSize},
          {"hmm_states", 'i', 0, hmm_states.data(), kSize},
          {"next_states", 'i', 0, next_states.data(), kSize},
          {"transition_scores", 'd', 0, scores.data(), kSize},
          {"adds_transitions", kNumber, 1, nullptr, 0},
          {"words_on_start", kNumber, 1, nullptr, 0}};
}

// How a file is read.
struct Reading {
  std::string_view file;
  size_t piece_size;
};

// A parser on a file, and a record of all that it has given.
class Session {
 public:
  explicit Session(const Reading& reading) : reading_(reading), rest_(reading.file) {
    current = this;
    // Every other file is read with a model.
    static const std::vector<Value> model = model_arguments();
    if (reading.file.size() % 2 == 1) arguments_ = model;
  }

  std::string& record() { return record_; }
  bool has(const char* name) const { return numbers_.contains(name) || arrays_.contains(name); }
  int64_t number(const char* name) const { return numbers_.at(name); }
  template <class T = int32_t>
  std::span<const T> array(const char* name) const {
    const std::vector<char>& bytes = arrays_.at(name);
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  bool call(const char* reader, int64_t amount = 0) {
    const int status =
        torchext_io_call(parser_.get(), reader, amount, arguments_.data(), std::ssize(arguments_));
    expect(status == kDone || status == kMalformed, "only malformed input fails");
    expect(status == kDone || *exchange_.message != 0, "a failure has a message");
    expect(exchange_.place.byte <= std::ssize(reading_.file), "places lie in the file");
    record_ += exchange_.message;
    record_ += std::to_string(exchange_.place.byte) + ":" + std::to_string(exchange_.place.line);
    take();
    return status == kDone;
  }

  bool next_key() { return call("key") && !array<char>("text").empty(); }
  void restart(size_t byte) {
    rest_ = reading_.file.substr(byte);
    call("restart", static_cast<int64_t>(byte));
  }

 private:
  void take() {
    numbers_.clear();
    arrays_.clear();
    std::vector<void*> addresses;
    for (const Value& value : std::span(exchange_.results, exchange_.num_results)) {
      if (value.type == kNumber) {
        record_ += std::to_string(numbers_[value.name] = static_cast<int64_t>(value.number));
      } else if (value.type == kText) {
        const auto* text = static_cast<const char*>(value.data);
        arrays_[value.name].assign(text, text + value.count);
      } else {
        arrays_[value.name].resize(value.count * (value.type == 'i' || value.type == 'f' ? 4 : 8));
        addresses.push_back(arrays_[value.name].data());
      }
    }
    torchext_io_take(parser_.get(), addresses.data());
    for (const auto& [name, bytes] : arrays_) record_.append(bytes.begin(), bytes.end());
  }

  static void pull() {
    const std::string_view piece = current->rest_.substr(0, current->reading_.piece_size);
    current->rest_.remove_prefix(piece.size());
    current->exchange_.piece = piece.data();
    current->exchange_.piece_size = std::ssize(piece);
  }

  static inline Session* current = nullptr;
  Reading reading_;
  std::string_view rest_;
  std::span<const Value> arguments_;
  std::map<std::string, int64_t> numbers_;
  std::map<std::string, std::vector<char>> arrays_;
  std::string record_;
  Exchange exchange_{};
  std::unique_ptr<Parser, void (*)(Parser*)> parser_{torchext_io_open(&exchange_, pull), torchext_io_close};
};

void expect_states(const Session& session, std::initializer_list<const char*> names) {
  for (const char* name : names)
    expect_below(session.array(name), session.number("num_states"), "arcs join states");
}

bool take_lattice(Session& session) {
  if (!session.call("lattice")) return false;
  expect_states(session, {"sources", "targets"});
  expect_below(session.array("pdfs"), INT32_MAX, "pdfs are ids");
  expect_ends(session.array("frame_ends"), session.array("labels").size());
  expect_scores(session.array<double>("graph_scores"));
  expect_scores(session.array<double>("acoustic_scores"));
  return true;
}

bool take_fst(Session& session) {
  if (!session.call("fst")) return false;
  expect_states(session, {"sources", "targets", "final_states"});
  expect_below(session.array("words"), INT32_MAX, "words are ids");
  return true;
}

bool take_graph(Session& session) {
  if (!session.call("graph")) return false;
  const int64_t states = session.number("num_states");
  expect(states == 0 || session.number("start") < states, "the start is a state");
  expect_states(session, {"sources", "targets", "final_states"});
  expect_below(session.array("pdfs"), INT32_MAX, "pdfs are ids");
  expect_ends(session.array("word_ends"), session.array("words").size());
  expect_ends(session.array("final_word_ends"), session.array("final_words").size());
  expect_scores(session.array<double>("scores"));
  expect_scores(session.array<double>("final_scores"));
  return true;
}

bool take_alignment(Session& session) {
  if (!session.call("alignment")) return false;
  for (const int64_t pdf : session.array<int64_t>("pdfs")) expect(pdf >= 0, "pdfs are ids");
  return true;
}

bool take_matrix(Session& session) {
  if (!session.call("matrix")) return false;
  const auto count = static_cast<size_t>(session.number("rows") * session.number("columns"));
  expect(session.array<float>("values").size() == count || session.array<double>("values").size() == count,
         "a matrix has a value in each cell");
  return true;
}

bool take_model(Session& session) {
  if (!session.call("model")) return false;
  expect_below(session.array("pdfs").subspan(1), INT32_MAX, "pdfs are ids");
  expect_below(session.array("phones").subspan(1), kMostPhones + 1, "phones are ids");
  expect(session.array<double>("log_probs").size() == session.array("pdfs").size(),
         "each id has a probability");
  return session.call("finish");
}

bool take_line(Session& session) { return session.call("rest_of_line"); }

bool take_word_lattice(Session& session) {
  if (!session.call("slf") || !session.has("sources")) return false;
  const auto names = [&](const char* name) { return std::ranges::count(session.array<char>(name), '\0'); };
  expect(names("header") % 2 == 0, "header fields have values");
  expect_states(session, {"sources", "targets"});
  expect_below(session.array("words"), names("symbols"), "words have spellings");
  expect_ends(session.array("unit_ends"), session.array("unit_models").size());
  expect_below(session.array("unit_models"), names("model_names"), "models have names");
  expect_below(session.array("unit_frames"), INT32_MAX, "durations are not negative");
  for (const char* name : {"graph_scores", "acoustic_scores", "pronunciation_scores"}) {
    expect(session.array<double>(name).size() == session.array("sources").size(), "each link has scores");
    expect_scores(session.array<double>(name));
  }
  return true;
}

bool take_language_model(Session& session) {
  if (!session.call("arpa")) return false;
  const auto offsets = session.array("offsets");
  const int64_t words = std::ranges::count(session.array<char>("spellings"), '\n');
  expect(offsets[0] == 1 && offsets[1] == words + 1, "each word has a unigram");
  expect_ends(offsets, session.array("words").size());
  expect_below(session.array("words"), words, "words have spellings");
  for (const char* name : {"scores", "backoffs"}) {
    expect(session.array<float>(name).size() + 1 == offsets.size(), "each n-gram has scores");
    for (const float score : session.array<float>(name))
      expect(score < HUGE_VALF, "no score is NaN or +infinity");
  }
  return true;
}

template <bool (*take)(Session&)>
std::string as_file(const Reading& reading) {
  Session session(reading);
  take(session);
  return std::move(session.record());
}

template <bool (*take)(Session&)>
std::string as_archive(const Reading& reading) {
  Session session(reading);
  while (session.next_key() && take(session)) continue;
  return std::move(session.record());
}

// As an scp leads to it: as a lone object, and from an offset, which may be wrong.
template <bool (*take)(Session&)>
void as_listed(std::string_view file) {
  Session session({file, SIZE_MAX});
  session.call("lone_object");
  session.restart(std::min(file.find(' ') + 1, file.size()));
  take(session);
}

std::string as_slf(const Reading& reading) {
  Session session(reading);
  while (take_word_lattice(session)) continue;
  return std::move(session.record());
}

template <std::string (*read)(const Reading&)>
void twice(std::string_view file) {
  const std::string whole = read({file, SIZE_MAX});
  // Posteriors of a frame or two may show only at the next key, as no reader waits for a byte that it does
  // not need.
  expect(whole == read({file, 1 + (file.size() % 13)}) || whole.find("got posteriors") != std::string::npos,
         "the result does not depend on how the bytes arrive");
}

using Target = void (*)(std::string_view);

Target target_named(std::string_view name) {
  if (name == "lattices") {
    return [](std::string_view file) {
      twice<as_archive<take_lattice>>(file);
      as_listed<take_lattice>(file);
    };
  }
  if (name == "graphs") {
    return [](std::string_view file) {
      twice<as_file<take_graph>>(file);
      twice<as_archive<take_graph>>(file);
      as_file<take_fst>({file, SIZE_MAX});
    };
  }
  if (name == "alignments") {
    return [](std::string_view file) {
      twice<as_archive<take_alignment>>(file);
      twice<as_archive<take_line>>(file);
    };
  }
  if (name == "matrices") {
    return [](std::string_view file) {
      twice<as_archive<take_matrix>>(file);
      as_listed<take_matrix>(file);
    };
  }
  if (name == "model") return twice<as_file<take_model>>;
  if (name == "arpa") return twice<as_file<take_language_model>>;
  expect(name == "slf", "TORCHEXT_FUZZ_TARGET names a target");
  return twice<as_slf>;
}

}  // namespace
}  // namespace torchext::io::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const char* const name = std::getenv("TORCHEXT_FUZZ_TARGET");
  static const auto target = torchext::io::fuzz::target_named(name == nullptr ? "" : name);
  target({data, size});
  return 0;
}
