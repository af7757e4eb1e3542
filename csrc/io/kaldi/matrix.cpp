#include "io/kaldi/matrix.h"

namespace torchext::io {
namespace {

constexpr const char* kMatrixKind = "a matrix";

void check_size(const Matrix& matrix) {
  require(matrix.rows * matrix.columns <= kMostMatrixValues, "a matrix of ", matrix.rows, " by ",
          matrix.columns, " has more than ", kMostMatrixValues, " values");
}

template <class T>
void read_plain(Input& input, Matrix& matrix, std::vector<T>& values) {
  Fields fields(input, true);
  matrix.rows = fields.integer(0, kMostMatrixValues, "a number of rows");
  matrix.columns = fields.integer(0, kMostMatrixValues, "a number of columns");
  check_size(matrix);
  input.append(values, matrix.rows * matrix.columns);
}

struct Range {
  float least;
  float width;
};

Range read_compressed_header(Input& input, Matrix& matrix) {
  const Range range{.least = input.read<float>(), .width = input.read<float>()};
  matrix.rows = in_range(input.read<int32_t>(), 0, kMostMatrixValues, "a number of rows");
  matrix.columns = in_range(input.read<int32_t>(), 0, kMostMatrixValues, "a number of columns");
  check_size(matrix);
  return range;
}

// CM2 and CM3: codes spread evenly over one range. Here and below the roundings are those that give
// Kaldi's bits.
template <class Code>
void read_uniform(Input& input, Matrix& matrix) {
  const Range range = read_compressed_header(input, matrix);
  std::vector<Code> codes;
  input.append(codes, matrix.rows * matrix.columns);
  const auto step = static_cast<float>(range.width * (1.0 / std::numeric_limits<Code>::max()));
  matrix.floats.resize(codes.size());
  std::ranges::transform(codes, matrix.floats.begin(),
                         [&](Code code) { return range.least + static_cast<float>(code) * step; });
}

// CM: each column has its own values at the codes 0, 64, 192 and 255, with straight lines between.
void read_piecewise(Input& input, Matrix& matrix) {
  constexpr size_t kKnots = 4;
  constexpr int kKnotCodes[kKnots] = {0, 64, 192, 255};
  constexpr double kSlopes[kKnots - 1] = {1 / 64.0, 1 / 128.0, 1 / 63.0};
  const Range range = read_compressed_header(input, matrix);
  // Kaldi gives an empty matrix a header that is four bytes too long.
  if (matrix.rows == 0 && matrix.columns == 0) input.accept({"\0\0\0\0", 4});
  const auto rows = static_cast<size_t>(matrix.rows);
  const auto columns = static_cast<size_t>(matrix.columns);
  std::vector<uint16_t> knots;
  std::vector<uint8_t> codes;
  input.append(knots, matrix.columns * static_cast<int64_t>(kKnots));
  input.append(codes, matrix.rows * matrix.columns);
  matrix.floats.resize(codes.size());
  const float step = range.width * (1.0F / std::numeric_limits<uint16_t>::max());
  for (size_t column = 0; column < columns; ++column) {
    float values[kKnots];
    for (size_t i = 0; i < kKnots; ++i) {
      values[i] = range.least + step * static_cast<float>(knots[column * kKnots + i]);
    }
    for (size_t row = 0; row < rows; ++row) {
      const int code = codes[column * rows + row];
      const int piece = static_cast<int>(code > kKnotCodes[1]) + static_cast<int>(code > kKnotCodes[2]);
      const float rise = (values[piece + 1] - values[piece]) * static_cast<float>(code - kKnotCodes[piece]);
      matrix.floats[row * columns + column] = static_cast<float>(values[piece] + rise * kSlopes[piece]);
    }
  }
}

void read_text(Input& input, Matrix& matrix) {
  input.skip_blank();
  if (!input.accept("[")) wrong_kind(input, false, "a matrix, which starts with '['");
  for (input.skip_blank(); !input.accept("]"); input.skip_blank()) {
    int64_t count = 0;
    for (; !input.at_line_end() && input.peek() != ']' && (count == 0 || !input.accept(";")); ++count) {
      const std::string_view word = input.word("];");
      if (input.peek() == Input::kEnd) break;
      require(std::ssize(matrix.floats) < kMostMatrixValues, "more than ", kMostMatrixValues, " values");
      matrix.floats.push_back(to_float(word, "a number or ']'"));
    }
    if (input.peek() == Input::kEnd) input.cut_off();
    if (matrix.rows++ == 0) matrix.columns = count;
    require(count == matrix.columns, "expected ", matrix.columns, " numbers as in the first row, got ",
            count);
  }
  size_t ahead = 0;
  while (ahead < kMostWordBytes && is_space(input.peek_beyond(ahead))) ++ahead;
  require(input.peek_beyond(ahead) != '[' || !is_space(input.peek_beyond(ahead + 1)),
          "expected a matrix, got posteriors");
}

}  // namespace

void read_matrix(Input& input, Matrix& matrix) {
  matrix.rows = matrix.columns = 0;
  matrix.wide = false;
  matrix.floats.clear();
  matrix.doubles.clear();
  if (!open_object(input, kMatrixKind)) {
    read_text(input, matrix);
  } else if (input.accept("FM ")) {
    read_plain(input, matrix, matrix.floats);
  } else if (input.accept("DM ")) {
    matrix.wide = true;
    read_plain(input, matrix, matrix.doubles);
  } else if (input.accept("CM ")) {
    read_piecewise(input, matrix);
  } else if (input.accept("CM2 ")) {
    read_uniform<uint16_t>(input, matrix);
  } else if (input.accept("CM3 ")) {
    read_uniform<uint8_t>(input, matrix);
  } else {
    if (input.starts_with("CM") && (input.peek(2) == Input::kEnd || input.peek(3) == Input::kEnd)) {
      input.cut_off();
    }
    wrong_kind(input, true, kMatrixKind);
  }
}

}  // namespace torchext::io
