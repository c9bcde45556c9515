// Reads JSON objects straight into columns. scanner.py says which keys go where, and owns all of the memory.
//
// It takes only what is valid JSON with values of the expected kinds. At anything else it stops, and leaves that object
// to Python. No byte is read before its place has been compared with `end`. It uses no C library.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MOST_FIELDS 64
#define MOST_COLUMNS 32
#define KEY_SLOTS 1024
#define MOST_DEPTH 64
#define LARGEST_MICROSECONDS 4000000000000000
#define INLINE static inline __attribute__((always_inline))

typedef const uint8_t *Place;  // in the text. A function returns where it stopped, or NULL if it could not go on.

// As `Kind` in scanner.py. The first three are kept as text.
enum Kind { ANY, STRING, STRING_OR_INTEGER, INTEGER, ADDRESS, TIME, OBJECT, REFUSED };

typedef struct {
    Place key;
    int64_t key_bytes;
    int64_t is_inner;  // whether it lies in the field of the kind OBJECT
    int64_t kind;
    int64_t column;  // Fields that are kept as text can share one, and must then be neighbours.
} Field;

typedef struct {
    Field fields[MOST_FIELDS];
    int64_t field_count;
    int64_t defaults[MOST_COLUMNS];
    // `prepare` fills in the rest.
    uint8_t field_by_hash[KEY_SLOTS];  // its position plus 1
    uint8_t first_field[MOST_COLUMNS];
    uint8_t last_field[MOST_COLUMNS];
} Layout;

typedef struct {
    uint32_t hash, start, bytes, code;
} TextSlot;

typedef struct {
    int64_t *values;  // column after column, each with room for `most_rows`
    int64_t most_rows, rows;
    uint64_t used_columns;  // a bit for each; the others' memory is never touched
    uint8_t *texts;         // each distinct one: its column as a letter, its fields with 0 between them, and then 1
    int64_t most_text_bytes, text_bytes;
    TextSlot *slots;  // a power of two, all zero at first
    int64_t slot_count, text_count;
    int64_t is_full;
    int64_t codes_given[MOST_COLUMNS];
} Batch;

// The text from the end of one value to the start of the next, with the key in it. Keys mostly come in the same order.
typedef struct {
    Place text;
    int32_t bytes;
    int16_t field;  // its position, or -1
    int16_t slot;   // of its key
} LeadIn;

typedef struct {
    // The one that last followed each key's slot, and then the opening brace. These outlast the row.
    LeadIn lead_ins[2][KEY_SLOTS + 1];  // outside and inside the field of the kind OBJECT
    uint64_t fields, columns;           // a bit for each that the object has
    uint64_t text_columns;
    int64_t text_bytes;
    int64_t values[MOST_COLUMNS];
    Place starts[MOST_FIELDS], ends[MOST_FIELDS];
} Row;

// Text is searched eight bytes at a time. The first byte is the lowest.
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stepscope needs a little-endian processor");
#define EACH(byte) (0x0101010101010101u * (byte))

INLINE uint64_t word_at(Place at) {
    uint64_t word;
    __builtin_memcpy(&word, at, 8);
    return word;
}

// The next eight bytes, with 0 for those past the end. No JSON has a 0, so every search stops there.
INLINE uint64_t word_before(Place at, Place end) {
    if (__builtin_expect(end - at >= 8, true)) return word_at(at);
    uint64_t word = 0;
    while (end > at) word = word << 8 | *--end;
    return word;
}

INLINE uint8_t byte_before(Place at, Place end) { return at < end ? *at : 0; }

// Sets the top bit of the first byte that is below `limit`, and of no byte before it.
INLINE uint64_t first_below(uint64_t word, uint8_t limit) { return (word - EACH(limit)) & ~word & EACH(0x80); }

INLINE bool is_digit(uint8_t byte) { return (uint8_t)(byte - '0') < 10; }

INLINE Place skip_space(Place at, Place end) {
    for (;;) {
        uint8_t byte = byte_before(at, end);
        if (byte > ' ' || (byte != ' ' && byte != '\n' && byte != '\r' && byte != '\t')) return at;
        uint64_t others = word_before(++at, end) ^ EACH(' ');
        at += others ? __builtin_ctzll(others) / 8 : 8;
    }
}

// The value of the four hexadecimal digits after `\u`, or -1.
static int32_t escaped_unit(Place at, Place end) {
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return -1;
    int32_t unit = 0;
    for (int i = 2; i < 6; i++) {
        uint8_t letter = (at[i] | 0x20) - 'a';
        if (!is_digit(at[i]) && letter > 5) return -1;
        unit = unit * 16 + (is_digit(at[i]) ? at[i] - '0' : letter + 10);
    }
    return unit;
}

static Place skip_escape(Place at, Place end) {
    switch (byte_before(at + 1, end)) {
        case '"': case '\\': case '/': case 'b': case 'f': case 'n': case 'r': case 't':
            return at + 2;
    }
    int32_t unit = escaped_unit(at, end);
    if (unit >> 10 == 0xD800 >> 10) return escaped_unit(at + 6, end) >> 10 == 0xDC00 >> 10 ? at + 12 : NULL;
    return unit < 0 || unit >> 10 == 0xDC00 >> 10 ? NULL : at + 6;
}

static Place skip_utf8(Place at, Place end) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    int bytes = *at >= 0xF8 ? 0 : *at >= 0xF0 ? 4 : *at >= 0xE0 ? 3 : *at >= 0xC0 ? 2 : 0;
    if (!bytes || end - at < bytes) return NULL;
    uint32_t point = *at & (0x7F >> bytes);
    for (int i = 1; i < bytes; i++) {
        if (at[i] >> 6 != 2) return NULL;
        point = point << 6 | (at[i] & 0x3F);
    }
    return point < least[bytes] || point > 0x10FFFF || point >> 11 == 0xD800 >> 11 ? NULL : at + bytes;
}

// Goes up to the first quote, backslash, control character or byte outside ASCII.
INLINE Place skip_plain_text(Place at, Place end) {
    for (;; at += 8) {
        uint64_t word = word_before(at, end);
        uint64_t stops = first_below(word ^ EACH('"'), 1) | first_below(word ^ EACH('\\'), 1) | first_below(word, ' ');
        if ((stops |= word & EACH(0x80))) return at + __builtin_ctzll(stops) / 8;
    }
}

INLINE Place skip_string(Place at, Place end) {
    if (byte_before(at, end) != '"') return NULL;
    for (at++; at;) {
        uint8_t byte = byte_before(at = skip_plain_text(at, end), end);
        if (byte == '"') return at + 1;
        at = byte == '\\' ? skip_escape(at, end) : byte >= 0x80 ? skip_utf8(at, end) : NULL;
    }
    return NULL;
}

INLINE Place skip_digits(Place at, Place end) {
    if (!is_digit(byte_before(at, end))) return NULL;
    while (is_digit(byte_before(++at, end))) continue;
    return at;
}

INLINE Place skip_integer(Place at, Place end) {
    at += byte_before(at, end) == '-';
    return byte_before(at, end) == '0' ? at + 1 : skip_digits(at, end);
}

INLINE Place skip_word(Place at, Place end, const char *word) {
    for (; *word; word++, at++)
        if (byte_before(at, end) != (uint8_t)*word) return NULL;
    return at;
}

INLINE Place skip_scalar(Place at, Place end) {
    switch (byte_before(at, end)) {
        case '"': return skip_string(at, end);
        case 't': return skip_word(at, end, "true");
        case 'f': return skip_word(at, end, "false");
        case 'n': return skip_word(at, end, "null");
    }
    at = skip_integer(at, end);
    if (at && byte_before(at, end) == '.') at = skip_digits(at + 1, end);
    if (!at || (byte_before(at, end) | 0x20) != 'e') return at;
    uint8_t sign = byte_before(++at, end);
    return skip_digits(at + (sign == '+' || sign == '-'), end);
}

INLINE Place skip_colon(Place at, Place end) {
    return byte_before(at = skip_space(at, end), end) == ':' ? skip_space(at + 1, end) : NULL;
}

static Place skip_value(Place at, Place end) {
    uint64_t in_object = 0;  // a bit for each open bracket, with the innermost lowest
    for (int depth = 0;;) {
        uint8_t byte = byte_before(at, end);
        bool has_opened = byte == '[' || byte == '{';
        if (has_opened && ++depth > MOST_DEPTH) return NULL;
        if (has_opened) in_object = in_object << 1 | (byte == '{');
        if (!(at = has_opened ? at + 1 : skip_scalar(at, end))) return NULL;
        while (depth && byte_before(at = skip_space(at, end), end) == (in_object & 1 ? '}' : ']'))
            at++, depth--, in_object >>= 1, has_opened = false;
        if (!depth) return at;
        if (!has_opened && byte_before(at, end) != ',') return NULL;
        if (!has_opened) at = skip_space(at + 1, end);
        if (in_object & 1 && (!(at = skip_string(at, end)) || !(at = skip_colon(at, end)))) return NULL;
    }
}

INLINE Place read_digits(Place at, Place end, uint64_t *value) {
    Place first = at;
    uint64_t sum = 0;
    for (uint8_t byte; is_digit(byte = byte_before(at, end)); at++) sum = sum * 10 + (byte - '0');
    *value = sum;
    return at == first || at - first > 19 || (*first == '0' && at - first > 1) ? NULL : at;
}

// Microseconds become nanoseconds without passing through a double, whose steps are too wide for a date.
INLINE Place read_fraction(Place at, Place end, uint64_t *value) {
    if (*value >= LARGEST_MICROSECONDS) return NULL;
    *value *= 1000;
    if (byte_before(at, end) != '.') return at;
    Place stop = skip_digits(++at, end);
    if (!stop) return NULL;
    for (int scale = 100; scale && at < stop; scale /= 10) *value += (*at++ - '0') * scale;
    if (at == stop) return stop;
    bool is_past_half = *at > '5', is_half = *at == '5';
    while (++at < stop) is_past_half |= is_half && *at != '0';
    *value += is_past_half || (is_half && *value % 2);
    return stop;
}

// Some tools put quotes around numbers, or `.0` after integers, when they save a trace again.
INLINE Place read_number(Place at, Place end, bool is_time, int64_t *value) {
    bool is_quoted = byte_before(at, end) == '"', is_negative = byte_before(at += is_quoted, end) == '-';
    uint64_t size;
    at = read_digits(at + is_negative, end, &size);
    if (at && is_time) at = read_fraction(at, end, &size);
    if (at && !is_time && skip_word(at, end, ".0")) at += 2;
    if (!at || size > (uint64_t)INT64_MAX + is_negative) return NULL;
    *value = (int64_t)(is_negative ? -size : size);
    return !is_quoted ? at : byte_before(at, end) == '"' ? at + 1 : NULL;
}

INLINE uint64_t mixed(uint64_t hash, uint64_t word) {
    __uint128_t product = (__uint128_t)(hash ^ word) * 0x9E3779B97F4A7C15u;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

INLINE bool are_equal(Place one, Place other, int64_t bytes) {
    if (bytes < 8) {
        while (bytes && *one == *other) one++, other++, bytes--;
        return !bytes;
    }
    for (int64_t at = 0; at < bytes - 8; at += 8)
        if (word_at(one + at) != word_at(other + at)) return false;
    return word_at(one + bytes - 8) == word_at(other + bytes - 8);
}

INLINE uint64_t key_slot(Place key, int64_t bytes, Place end) {
    uint64_t head = word_before(key, end);
    return mixed(bytes, bytes < 8 ? head & ((1ull << 8 * bytes) - 1) : head) % KEY_SLOTS;
}

INLINE int find_field(const Layout *layout, Place key, int64_t bytes, Place end, bool is_inner) {
    for (uint64_t slot = key_slot(key, bytes, end); layout->field_by_hash[slot]; slot = (slot + 1) % KEY_SLOTS) {
        const Field *field = &layout->fields[layout->field_by_hash[slot] - 1];
        if (field->key_bytes == bytes && field->is_inner == is_inner && are_equal(field->key, key, bytes))
            return layout->field_by_hash[slot] - 1;
    }
    return -1;
}

static Place read_object(const Layout *layout, Place at, Place end, bool is_inner, Row *row);

INLINE Place read_field(const Layout *layout, int position, Place at, Place end, Row *row) {
    const Field *field = &layout->fields[position];
    if (field->kind == REFUSED || row->fields >> position & 1) return NULL;
    row->fields |= 1ull << position;
    if (field->kind == OBJECT) return field->is_inner ? NULL : read_object(layout, at, end, true, row);
    row->columns |= 1ull << field->column;
    if (field->kind >= INTEGER) {
        Place stop = read_number(at, end, field->kind == TIME, &row->values[field->column]);
        if (stop || field->kind != ADDRESS) return stop;
        row->values[field->column] = layout->defaults[field->column];
        return skip_integer(at, end);
    }
    bool is_string = field->kind == STRING || byte_before(at, end) == '"';
    Place stop = is_string ? skip_string(at, end) : field->kind == ANY ? skip_value(at, end) : skip_integer(at, end);
    if (!stop) return NULL;
    row->text_columns |= 1ull << field->column;
    row->text_bytes += stop - at;
    row->starts[position] = at;
    return row->ends[position] = stop;
}

INLINE Place read_lead_in(const Layout *layout, Place at, Place end, bool is_inner, bool is_first, LeadIn *lead_in) {
    Place start = at;
    if (!is_first && byte_before(at = skip_space(at, end), end) != ',') return NULL;
    if (byte_before(at = skip_space(at + !is_first, end), end) != '"') return NULL;
    Place key = at + 1, key_end = skip_string(at, end);
    if (!key_end || !(at = skip_colon(key_end--, end))) return NULL;
    for (Place each = key; each < key_end; each++)  // An escaped letter could spell a known key.
        if ((uint32_t)escaped_unit(each, key_end) < 0x80) return NULL;
    int field = find_field(layout, key, key_end - key, end, is_inner);
    *lead_in = (LeadIn){start, at - start, field, key_slot(key, key_end - key, end)};
    return at;
}

static Place read_object(const Layout *layout, Place at, Place end, bool is_inner, Row *row) {
    if (byte_before(at++, end) != '{') return NULL;
    for (int last = KEY_SLOTS; at;) {
        LeadIn *lead_in = &row->lead_ins[is_inner][last];
        if (lead_in->bytes && end - at > lead_in->bytes && are_equal(lead_in->text, at, lead_in->bytes))
            at = skip_space(at + lead_in->bytes, end);
        else if (byte_before(skip_space(at, end), end) == '}')
            return skip_space(at, end) + 1;
        else if (!(at = read_lead_in(layout, at, end, is_inner, last == KEY_SLOTS, lead_in)))
            return NULL;
        last = lead_in->slot;
        at = lead_in->field < 0 ? skip_value(at, end) : read_field(layout, lead_in->field, at, end, row);
    }
    return NULL;
}

// Joins a column's fields after the batch's texts, and keeps the result if it is new. Up to 7 bytes more are written.
static int64_t text_code(const Layout *layout, Batch *batch, const Row *row, int column, Place end) {
    uint8_t *text = batch->texts + batch->text_bytes, *next = text;
    uint64_t hash = *next++ = 'A' + column;
    for (int position = layout->first_field[column]; position <= layout->last_field[column]; position++) {
        int64_t left = row->fields >> position & 1 ? row->ends[position] - row->starts[position] : 0;
        for (Place at = left ? row->starts[position] : NULL; left > 0;) {
            int bytes = left < 8 ? left : 8;
            uint64_t word = word_before(at, end) & ~0ull >> (64 - 8 * bytes);
            __builtin_memcpy(next, &word, 8);
            hash = mixed(hash, word), at += bytes, next += bytes, left -= bytes;
        }
        *next++ = position == layout->last_field[column];
        hash++;
    }
    uint32_t bytes = next - text;
    for (uint64_t at = hash = mixed(hash, bytes);; at++) {
        TextSlot *slot = &batch->slots[at & (batch->slot_count - 1)];
        if (!slot->bytes) {
            *slot = (TextSlot){hash >> 32, batch->text_bytes, bytes, batch->codes_given[column]++};
            batch->text_bytes += bytes, batch->text_count++;
            return slot->code;
        }
        if (slot->hash == hash >> 32 && slot->bytes == bytes && are_equal(batch->texts + slot->start, text, bytes))
            return slot->code;
    }
}

static void add_row(const Layout *layout, Batch *batch, const Row *row, Place end) {
    for (uint64_t columns = batch->used_columns | row->columns; columns; columns &= columns - 1) {
        int column = __builtin_ctzll(columns);
        int64_t *values = batch->values + column * batch->most_rows;
        if (!(batch->used_columns >> column & 1))
            for (int64_t earlier = 0; earlier < batch->rows; earlier++) values[earlier] = layout->defaults[column];
        values[batch->rows] = row->text_columns >> column & 1 ? text_code(layout, batch, row, column, end)
                              : row->columns >> column & 1    ? row->values[column]
                                                              : layout->defaults[column];
    }
    batch->used_columns |= row->columns;
    batch->rows++;
}

void prepare(Layout *layout) {
    for (int position = layout->field_count - 1; position >= 0; position--) {
        const Field *field = &layout->fields[position];
        uint64_t slot = key_slot(field->key, field->key_bytes, field->key + field->key_bytes);
        while (layout->field_by_hash[slot]) slot = (slot + 1) % KEY_SLOTS;
        layout->field_by_hash[slot] = position + 1;
        if (field->kind >= INTEGER) continue;
        layout->first_field[field->column] = position;
        if (layout->last_field[field->column] < position) layout->last_field[field->column] = position;
    }
}

// Adds a row for each object from `start` on, and returns where the last of them ends. Commas may lie between them.
int64_t scan(const Layout *layout, Batch *batch, Place text, int64_t start, int64_t bytes) {
    Place done = text + start, end = text + bytes;
    Row row;
    for (int at = 0; at <= KEY_SLOTS; at++) row.lead_ins[0][at].bytes = row.lead_ins[1][at].bytes = 0;
    for (;;) {
        Place at = skip_space(done, end);
        while (byte_before(at, end) == ',') at = skip_space(at + 1, end);
        row.fields = row.columns = row.text_columns = row.text_bytes = 0;
        if (!(at = read_object(layout, at, end, false, &row))) return done - text;
        int64_t most_added = row.text_bytes + MOST_FIELDS + MOST_COLUMNS + 8;
        batch->is_full = batch->rows == batch->most_rows || batch->text_bytes + most_added > batch->most_text_bytes ||
                         2 * (batch->text_count + MOST_COLUMNS) > batch->slot_count;
        if (batch->is_full) return done - text;
        add_row(layout, batch, &row, end);
        done = at;
    }
}
