/* An NVTX tool that logs what it hears. NVTX loads the library named in NVTX_INJECTION64_PATH, calls
 * InitializeInjectionNvtx2, and from then on calls whatever that has put in its function tables.
 *
 * Each call is a line in the file NVTX_LISTENER_LOG: its kind, a number, and its text in hexadecimal. The number is
 * the thread for a push, pop or mark, and the range for a start or end. */

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CALLBACK_EXPORTS = 1, CORE_MODULE = 1, DOMAIN_MODULE = 5 };
enum { MARK = 1, START = 2, END = 3, PUSH = 4, POP = 5, REGISTER_STRING = 10 };
enum { CORE_PUSH = 9, CORE_POP = 11 }; /* torch calls these, and the nvtx package those with a domain */

typedef void (*Function)(void);

struct CallbackExports {
    size_t size;
    int (*function_table)(int module, Function ***slots, unsigned *count);
};

struct Event {
    char category_colour_and_payload[32];
    int32_t text_kind;
    const char *text; /* or a registered string's handle, which register_string makes the same thing */
};

static FILE *log_file;
static atomic_uint_fast64_t ranges_started;

static void note(const char *kind, uint64_t number, const struct Event *event) {
    flockfile(log_file);
    fprintf(log_file, "%s %llu ", kind, (unsigned long long)number);
    for (const char *byte = event && event->text_kind ? event->text : ""; *byte; byte++)
        fprintf(log_file, "%02x", (unsigned char)*byte);
    fputc('\n', log_file);
    fflush(log_file);
    funlockfile(log_file);
}

static uint64_t this_thread(void) { return (uintptr_t)pthread_self(); }

static void mark(void *domain, const struct Event *event) { note("mark", this_thread(), event); }

static uint64_t start(void *domain, const struct Event *event) {
    uint64_t range = ++ranges_started;
    note("start", range, event);
    return range;
}

static void end(void *domain, uint64_t range) { note("end", range, NULL); }

static int push(void *domain, const struct Event *event) {
    note("push", this_thread(), event);
    return 0;
}

static int pop(void *domain) {
    note("pop", this_thread(), NULL);
    return 0;
}

static int core_push(const char *text) { return push(NULL, &(struct Event){.text_kind = 1, .text = text}); }

static int core_pop(void) { return pop(NULL); }

static const char *register_string(void *domain, const char *text) { return strdup(text); }

/* Called once by each library that holds a copy of NVTX. */
int InitializeInjectionNvtx2(const void *(*exports_of)(uint32_t kind)) {
    const struct CallbackExports *exports = exports_of(CALLBACK_EXPORTS);
    Function **slots;
    unsigned count;
    if (!log_file)
        log_file = fopen(getenv("NVTX_LISTENER_LOG"), "a");
    if (!log_file || !exports || !exports->function_table(DOMAIN_MODULE, &slots, &count) || count < REGISTER_STRING)
        return 0;
    *slots[MARK] = (Function)mark;
    *slots[START] = (Function)start;
    *slots[END] = (Function)end;
    *slots[PUSH] = (Function)push;
    *slots[POP] = (Function)pop;
    *slots[REGISTER_STRING] = (Function)register_string;
    if (!exports->function_table(CORE_MODULE, &slots, &count) || count < CORE_POP)
        return 0;
    *slots[CORE_PUSH] = (Function)core_push;
    *slots[CORE_POP] = (Function)core_pop;
    return 1;
}
