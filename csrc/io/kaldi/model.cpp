#include "io/kaldi/model.h"

namespace torchext::io {
namespace {

// Each state's transitions, as their next states.
using Hmm = std::vector<std::vector<int32_t>>;

struct Hmms {
  // -1 for a phone that has none.
  std::vector<int32_t> hmm_of_phone;
  std::vector<Hmm> hmms;
};

struct Tuple {
  int32_t phone;
  int32_t state;
  int32_t forward_pdf;
  int32_t self_loop_pdf;
  const Hmm* hmm;
};

int32_t read_transition(Fields& fields) {
  const int32_t next = fields.integer(0, kMostHmmStates - 1, "a next HMM state");
  fields.real("a probability");
  return next;
}

void skip_pdf_class(Fields& fields) { fields.integer(-1, kLargestId, "a pdf class"); }

Hmms read_binary_topology(Input& input, Fields& fields) {
  Hmms topology;
  input.skip(int64_t{sizeof(int32_t)} * fields.integer(0, kMostPhones, "a number of phones"));
  input.append(topology.hmm_of_phone, fields.integer(0, kMostPhones + 1, "a number of phones"));
  int32_t entries = fields.integer(-1, kMostPhones, "a number of topology entries");
  const bool two_classes = entries == -1;
  if (two_classes) entries = fields.integer(0, kMostPhones, "a number of topology entries");
  for (; entries > 0; --entries) {
    Hmm& hmm = topology.hmms.emplace_back();
    for (int32_t states = fields.integer(0, kMostHmmStates, "a number of HMM states"); states > 0; --states) {
      skip_pdf_class(fields);
      if (two_classes) skip_pdf_class(fields);
      auto& next_states = hmm.emplace_back();
      for (int32_t left = fields.integer(0, kMostHmmStates, "a number of transitions"); left > 0; --left) {
        next_states.push_back(read_transition(fields));
      }
    }
  }
  fields.expect("</Topology>");
  return topology;
}

// True for `token`, and false for `closing`.
bool another(Fields& fields, std::string_view token, std::string_view closing) {
  const std::string_view found = fields.token();
  if (found != token && found != closing) fail("expected ", token, " or ", closing, ", got ", quoted(found));
  return found == token;
}

std::vector<int32_t> read_text_state(Input& input, Fields& fields) {
  input.skip_blank();
  if (input.accept("<PdfClass>")) {
    skip_pdf_class(fields);
  } else if (input.accept("<ForwardPdfClass>")) {
    skip_pdf_class(fields);
    fields.expect("<SelfLoopPdfClass>");
    skip_pdf_class(fields);
  }
  std::vector<int32_t> next_states;
  while (another(fields, "<Transition>", "</State>")) {
    require(std::ssize(next_states) < kMostHmmStates, "more than ", kMostHmmStates, " transitions");
    next_states.push_back(read_transition(fields));
  }
  return next_states;
}

Hmms read_text_topology(Input& input, Fields& fields) {
  Hmms topology;
  while (another(fields, "<TopologyEntry>", "</Topology>")) {
    require(std::ssize(topology.hmms) < kMostPhones, "more than ", kMostPhones, " topology entries");
    fields.expect("<ForPhones>");
    for (input.skip_blank(); !input.accept("</ForPhones>"); input.skip_blank()) {
      const auto phone = static_cast<size_t>(fields.integer(1, kMostPhones, "a phone"));
      if (phone >= topology.hmm_of_phone.size()) topology.hmm_of_phone.resize(phone + 1, -1);
      require(topology.hmm_of_phone[phone] < 0, "the topology lists phone ", phone, " twice");
      topology.hmm_of_phone[phone] = static_cast<int32_t>(topology.hmms.size());
    }
    Hmm& hmm = topology.hmms.emplace_back();
    while (another(fields, "<State>", "</TopologyEntry>")) {
      const int32_t state = fields.integer(0, kMostHmmStates - 1, "an HMM state");
      require(state == std::ssize(hmm), "expected HMM state ", hmm.size(), ", got ", state);
      hmm.push_back(read_text_state(input, fields));
    }
  }
  return topology;
}

Tuple read_tuple(Fields& fields, const Hmms& topology, bool two_pdfs) {
  const int32_t phone = fields.integer(1, kMostPhones, "a phone");
  const int32_t entry = phone < std::ssize(topology.hmm_of_phone) ? topology.hmm_of_phone[phone] : -1;
  require(entry >= 0 && entry < std::ssize(topology.hmms), "the topology lacks phone ", phone);
  const Hmm& hmm = topology.hmms[entry];
  const int32_t state = fields.integer(0, std::ssize(hmm) - 1, "an HMM state");
  const int32_t pdf = fields.integer(0, kLargestId, "a pdf");
  return {phone, state, pdf, two_pdfs ? fields.integer(0, kLargestId, "a pdf") : pdf, &hmm};
}

std::vector<double> read_log_probs(Input& input, Fields& fields, bool binary, int64_t expected) {
  fields.expect("<LogProbs>");
  std::vector<double> values;
  int64_t count = 0;
  if (binary) {
    const bool narrow = another(fields, "FV", "DV");
    count = fields.integer(0, kMostTransitionIds + 1, "a number of log-probabilities");
    while (count == expected && std::ssize(values) < count) {
      values.push_back(narrow ? input.read<float>() : input.read<double>());
    }
  } else {
    fields.expect("[");
    for (input.skip_blank(); count <= expected && !input.accept("]"); input.skip_blank(), ++count) {
      values.push_back(fields.real("a log-probability"));
    }
  }
  require(count == expected, "expected ", expected,
          " log-probabilities, one more than the transition-ids, got ", count > expected ? "more" : "fewer");
  for (const double value : values) {
    require(value < std::numeric_limits<double>::infinity(), "expected a log-probability, got ", value);
  }
  fields.expect("</LogProbs>");
  return values;
}

}  // namespace

Model read_model(Input& input) {
  constexpr const char* kKind = "a transition model, which starts with <TransitionModel>";
  const bool binary = open_object(input, kKind);
  if (!binary) input.skip_blank();
  if (!input.starts_with("<TransitionModel>")) wrong_kind(input, binary, kKind);
  Fields fields(input, binary);
  fields.expect("<TransitionModel>");
  fields.expect("<Topology>");
  const Hmms topology = binary ? read_binary_topology(input, fields) : read_text_topology(input, fields);

  const bool two_pdfs = another(fields, "<Tuples>", "<Triples>");
  std::vector<Tuple> tuples;
  int64_t num_ids = 0;
  for (int32_t left = fields.integer(0, kMostTransitionIds, "a number of tuples"); left > 0; --left) {
    const Tuple& tuple = tuples.emplace_back(read_tuple(fields, topology, two_pdfs));
    num_ids += std::ssize((*tuple.hmm)[tuple.state]);
    require(num_ids <= kMostTransitionIds, "more than ", kMostTransitionIds, " transition-ids");
  }
  fields.expect(two_pdfs ? "</Tuples>" : "</Triples>");
  Model model;
  model.log_probs = read_log_probs(input, fields, binary, num_ids + 1);
  fields.expect("</TransitionModel>");

  for (int32_t state = 0; const Tuple& tuple : tuples) {
    for (const int32_t next : (*tuple.hmm)[tuple.state]) {
      model.pdfs.push_back(next == tuple.state ? tuple.self_loop_pdf : tuple.forward_pdf);
      model.phones.push_back(tuple.phone);
      model.states.push_back(state);
      model.hmm_states.push_back(tuple.state);
      model.next_states.push_back(next + 1 < std::ssize(*tuple.hmm) ? next : -1);
    }
    ++state;
  }
  return model;
}

}  // namespace torchext::io
