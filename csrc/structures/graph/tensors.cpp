#include "structures/graph/tensors.h"

namespace torchext::graph {
namespace {

// Leaves room for the kernels' small index arithmetic.
constexpr int64_t kMostEntries = int64_t{1} << 28;

// The list is in the order of GraphTables, in torchext/structures/_graph_tables.py. After the tables come
// the schedule and the plan [1, n], and the summary as sizes.
enum Position : int8_t { kPlan = 10, kPdfCount, kMostArcWords, kMostFinalWords, kTraits, kTensorCount };
enum Trait : int8_t { kPhones = 1, kTransitionIds = 2, kDeterministic = 4 };

// The bits above those hold the packed sizes of the schedule.
constexpr int kScheduleShift = 3;

// Calls table(entries, rows...) for each tensor [rows, entries].
template <class Sizes, class Rows, class Table>
void for_each_table(Sizes& sizes, Rows& t, const Table& table) {
  table(sizes.graphs, t.graph_state_end, t.graph_segment_end);
  table(sizes.states, t.entering_end, t.leaving_end, t.final_end);
  table(sizes.states, t.initial, t.final_sum, t.final_best);
  table(sizes.arcs, t.entering_source, t.entering_pdf, t.leaving_target, t.leaving_pdf, t.segment_source,
        t.segment_target, t.leaving_phone, t.leaving_transition_id, t.leaving_word_end);
  table(sizes.arcs, t.entering_score, t.leaving_score, t.segment_score);
  table(sizes.segments, t.segment_pdf, t.segment_end);
  table(sizes.finals, t.final_word_end);
  table(sizes.finals, t.final_score);
  table(sizes.arc_words, t.arc_words);
  table(sizes.final_words, t.final_words);
}

template <class T>
void place_rows(T* next, int64_t entries, std::initializer_list<Array<T>*> rows) {
  for (Array<T>* row : rows) {
    *row = {next, static_cast<int32_t>(entries)};
    next += entries;
  }
}

// Takes the schedule off the front of the table.
Schedule take_schedule(Array<int32_t>& table, const ScheduleSizes& sizes, const Graphs& graphs,
                       const char* name) {
  Schedule schedule{sizes};
  if (sizes.packed() == 0) return schedule;
  const int64_t words = schedule.place(nullptr, graphs.state_count()) / int64_t{sizeof(int32_t)};
  require_intact(words + kSizeBias < table.size && sizes.rows > 0 && sizes.tiles > 0 && sizes.classes > 0 &&
                     sizes.ports >= graphs.segment_pdf.size,
                 name);
  char* first = reinterpret_cast<char*>(table.data);
  table = {table.data + words, static_cast<int32_t>(table.size - words)};
  if (reinterpret_cast<uintptr_t>(first) % alignof(ArcRow) != 0) return {};
  schedule.place(first, graphs.state_count());
  return schedule;
}

Plan view_plan(const Array<const int32_t>& table, const Graphs& graphs, const char* name) {
  if (table.size <= kSizeBias) return {};
  const int32_t lists = 2 * graphs.segment_pdf.size;
  const int32_t fields = table.size - lists - graphs.arc_count();
  require_intact(fields > 0 && fields % (2 * kTaskFields * kTileTasks) == 0 && graphs.count() == 1 &&
                     lists > 0 && graphs.arc_count() > 0 && graphs.state_count() > 0,
                 name);
  return {{table.data, fields},
          {{table.data + fields, lists}, graphs.arc_count()},
          {table.data + fields + lists, graphs.arc_count()}};
}

}  // namespace

NewTables::NewTables(const Call& call, const TableSizes& sizes, const Summary& summary) {
  const auto add = [&]<class T>(int64_t entries, Array<T>& first, auto&... others) {
    require(entries <= kMostEntries, "the graphs are too large: a table needs ", entries,
            " entries, and the limit is 2^28");
    tensors.push_back(call.empty({1 + sizeof...(others), entries}, dtype_of<T>()));
    place_rows(static_cast<T*>(tensors.back().data_ptr()), entries, {&first, &others...});
  };
  // The words and the plan are often empty, and torch.compile specialises on 0 and 1.
  TableSizes padded = sizes;
  padded.arc_words += kSizeBias;
  padded.final_words += kSizeBias;
  for_each_table(padded, tables, add);
  Array<int32_t> plan;
  add(kSizeBias, plan);
  for (const Array<int32_t>& array : {tables.arc_words, tables.final_words, plan})
    backend::fill_bytes(array.data, 0, array.size * sizeof(int32_t), call.queue());
  const int64_t traits = (summary.has_phones ? kPhones : 0) |
                         (summary.has_transition_ids ? kTransitionIds : 0) |
                         (summary.is_deterministic ? kDeterministic : 0);
  for (const int64_t size : {summary.pdf_count, summary.most_arc_words, summary.most_final_words, traits})
    tensors.push_back(call.empty({size + kSizeBias, 0}, DType::kInt32));
}

void NewTables::set_plan(const Call& call, std::span<const int32_t> words, const ScheduleSizes& schedule) {
  tensors[kPlan] = call.empty({1, std::ssize(words)}, DType::kInt32);
  backend::copy_bytes(tensors[kPlan].data_ptr(), words.data(), words.size_bytes(), call.queue());
  tensors[kTraits] =
      call.empty({tensors[kTraits].size(0) + (schedule.packed() << kScheduleShift), 0}, DType::kInt32);
}

GivenGraphs view_graphs(const Call& call, const TensorList& tensors, const char* name) {
  require_intact(tensors.size() == kTensorCount, name);
  GivenGraphs given;
  TableSizes sizes{-1, -1, -1, -1, -1, -1, -1};
  const Tensor* next = tensors.data();
  for_each_table(sizes, given.tables, [&]<class T>(int64_t& entries, Array<T>& first, auto&... others) {
    T* data = call.array<T>(*next, name).data;
    const auto shape = next++->sizes();
    require_intact(shape.size() == 2 && shape[0] == 1 + sizeof...(others) && shape[1] <= kMostEntries &&
                       (entries < 0 || shape[1] == entries),
                   name);
    entries = shape[1];
    place_rows(data, entries, {&first, &others...});
  });
  const int64_t traits = size_in(tensors[kTraits], name);
  Array<int32_t> plan = call.array<int32_t>(tensors[kPlan], name);
  given.schedule = take_schedule(plan, ScheduleSizes::unpacked(traits >> kScheduleShift), given.tables, name);
  given.plan = view_plan(plan, given.tables, name);
  given.summary = {size_in(tensors[kPdfCount], name),       size_in(tensors[kMostArcWords], name),
                   size_in(tensors[kMostFinalWords], name), (traits & kPhones) != 0,
                   (traits & kTransitionIds) != 0,          (traits & kDeterministic) != 0};
  require_intact(
      given.summary.most_arc_words <= sizes.arc_words && given.summary.most_final_words <= sizes.final_words,
      name);
  return given;
}

}  // namespace torchext::graph
