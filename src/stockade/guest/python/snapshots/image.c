// The two moments of an exact snapshot at which no Python may run: copying a kernel's memory, and replacing it.
// It runs inside the confined kernel, with no libc and on a stack of its own. `make machine-code` builds it.
// image_unsafe.py has the same `struct state`, and decides everything that can be decided beforehand.

typedef unsigned long word;

#define STATE ((struct state *)0x100000010000)
#define PAGE 4096
#define MOST_THREADS 1024
#define MOST_RANGES 4096
#define MOST_RUNS 65536
#define LONGEST_RUN (32 << 20)
#define SHORTEST_REMAPPED (64 << 10)
#define PARK 33 // glibc's own signal, which no thread can block through glibc

enum { READ = 0, OPEN = 2, CLOSE = 3, LSEEK = 8, MMAP = 9, MPROTECT = 10, SIGACTION = 13, SIGPROCMASK = 14, PREAD = 17 };
enum { NANOSLEEP = 35, GETPID = 39, SIGALTSTACK = 131, PRCTL = 157, ARCH_PRCTL = 158, GETTID = 186, FUTEX = 202 };
enum { GETDENTS = 217, SET_TID_ADDRESS = 218, EXIT_GROUP = 231, TGKILL = 234, SET_ROBUST_LIST = 273 };
enum { GET_ROBUST_LIST = 274, RSEQ = 334 };
enum { EIO = 5, E2BIG = 7, EBUSY = 16, ENOSPC = 28 };

struct thread { word stack, tls, robust_list, robust_size, name[2]; };
struct ranges { word count; struct { word start, end; } each[MOST_RANGES]; };
struct run { word address, size, offset, may_be_mapped; };
struct region { word address, size, protection, flags, source, offset; }; // flags 0 reads, and -1 protects

struct state {
    // From here to `threads` goes into the image.
    word registers[7]; // the main thread's; first, for the assembly below
    word tid_offset, rseq_offset, rseq_size;
    word mask, alternate_stack[3], actions[65][4];
    word thread_count;
    struct thread threads[MOST_THREADS];

    word parked, released;
    word file, output, room, used, main_stack;
    struct ranges whole; // mappings whose every page is copied, since no file will have them
    struct ranges guarded; // where a file may take the place of anonymous memory
    word run_count;
    struct run runs[MOST_RUNS];
    word maps_size;
    char maps[8 << 20];

    word call_count, calls[32][6];
    struct { word file, start; } sources[MOST_RANGES];
    word region_count;
    struct region regions[4 * MOST_RUNS];

    word scratch[8192], signalled[MOST_THREADS];
};

#define HIDDEN __attribute__((visibility("hidden")))
HIDDEN void park(void), return_from_signal(void);
HIDDEN long start_thread(word stack, word tid_address, word tls, struct thread *thread);

// Offset 0 saves and offset 128 restores. Both return to the caller of the first: 0 or an error there, and 1 here.
__asm__(
    ".section .text.entry, \"ax\"\n"
    "   movabs $0x100000010000, %rax\n"
    "   mov %rbx, (%rax); mov %rbp, 8(%rax); mov %r12, 16(%rax); mov %r13, 24(%rax)\n"
    "   mov %r14, 32(%rax); mov %r15, 40(%rax); mov %rsp, 48(%rax)\n"
    "   mov %rax, %rsp\n" // our stack lies just below the state
    "   call save\n"
    "   jmp 1f\n"
    ".org 128\n"
    "   movabs $0x100000010000, %rsp\n"
    "   call restore\n"
    "1: mov %rsp, %rsi\n"
    "   mov (%rsi), %rbx; mov 8(%rsi), %rbp; mov 16(%rsi), %r12; mov 24(%rsi), %r13\n"
    "   mov 32(%rsi), %r14; mov 40(%rsi), %r15; mov 48(%rsi), %rsp\n"
    "   ret\n"
    // Linux has put all of a thread's registers on its stack, so a new thread need only return from this handler.
    "park:\n"
    "   mov %rsp, %rdi; push %rax; call wait_parked; pop %rax; ret\n"
    "return_from_signal:\n"
    "   mov $15, %eax; syscall\n"
    "start_thread:\n" // clone, with the flags that pthread_create gives
    "   mov %rdx, %r8; mov %rcx, %r9; mov %rsi, %rdx; mov %rsi, %r10; mov %rdi, %rsi\n"
    "   mov $0x3d0f00, %edi; mov $56, %eax; syscall\n"
    "   test %rax, %rax; jnz 2f\n"
    "   mov %r9, %rdi; push %rax; call adopt; pop %rax\n"
    "2: ret\n"
    ".text");

static inline __attribute__((always_inline)) long call(word number, word a, word b, word c, word d, word e, word f) {
    register word r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}
#define CALL(...) CALL_WITH_SIX(__VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define CALL_WITH_SIX(n, a, b, c, d, e, f, ...) call(n, (word)(a), (word)(b), (word)(c), (word)(d), (word)(e), (word)(f))

static word number(char **text, word base) {
    word value = 0;
    for (char digit; (digit = *(*text)++, digit >= '0' && digit <= '9') || (digit >= 'a' && digit <= 'f');)
        value = value * base + (digit <= '9' ? digit - '0' : digit - 'a' + 10);
    return value;
}

static int holds(struct ranges *ranges, word start, word end) {
    for (word i = 0; i < ranges->count; i++)
        if (ranges->each[i].start <= start && end <= ranges->each[i].end) return 1;
    return 0;
}

// Threads.

static void describe(struct thread *thread) {
    CALL(ARCH_PRCTL, 0x1003, &thread->tls);
    CALL(GET_ROBUST_LIST, 0, &thread->robust_list, &thread->robust_size);
    CALL(PRCTL, 16, thread->name);
}

HIDDEN void adopt(struct thread *thread) {
    CALL(SET_ROBUST_LIST, thread->robust_list, thread->robust_size);
    CALL(PRCTL, 15, thread->name);
    if (STATE->rseq_size) CALL(RSEQ, thread->tls + STATE->rseq_offset, STATE->rseq_size, 0, 0x53053053);
}

HIDDEN void wait_parked(word stack) {
    struct thread *thread = &STATE->threads[__atomic_fetch_add(&STATE->thread_count, 1, __ATOMIC_SEQ_CST)];
    thread->stack = stack;
    describe(thread);
    __atomic_fetch_add(&STATE->parked, 1, __ATOMIC_SEQ_CST); // from here on it writes to no memory
    while (!__atomic_load_n(&STATE->released, __ATOMIC_SEQ_CST)) CALL(FUTEX, &STATE->released, 128, 0);
    __atomic_fetch_sub(&STATE->parked, 1, __ATOMIC_SEQ_CST);
}

// Until every thread is parked, since one that still runs may start another.
static long park_others(long tasks) {
    word pid = CALL(GETPID, 0), count = 0, pause[2] = {0, 100000};
    for (int round = 0; round < 20000; round++) {
        word others = 0, parked = __atomic_load_n(&STATE->parked, __ATOMIC_SEQ_CST);
        long size = CALL(LSEEK, tasks, 0, 0);
        while ((size = CALL(GETDENTS, tasks, STATE->scratch, sizeof STATE->scratch)) > 0)
            for (char *entry = (char *)STATE->scratch; size > 0;) {
                char *name = entry + 19;
                word tid = number(&name, 10), length = *(unsigned short *)(entry + 16), seen = 0;
                entry += length, size -= length;
                if (!tid || tid == pid) continue;
                others++;
                while (seen < count && STATE->signalled[seen] != tid) seen++;
                if (seen == MOST_THREADS - 1) return -E2BIG;
                if (seen == count) CALL(TGKILL, pid, STATE->signalled[count++] = tid, PARK);
            }
        if (others == parked) return 0;
        CALL(NANOSLEEP, pause);
    }
    return -EBUSY;
}

// Memory.

static int is_zero(word *page) {
    for (int i = 0; i < PAGE / 8; i++)
        if (page[i]) return 0;
    return 1;
}

// A run is a stretch of pages that only this process has. `rights` is its mapping's "rw-p".
static long add_run(word start, word end, char *rights, int has_file, int is_whole, int is_stack) {
    if (start == end) return 0;
    if (STATE->run_count == MOST_RUNS) return -E2BIG;
    int fits = rights[1] == 'w' ? holds(&STATE->guarded, start, end) : has_file && rights[0] == 'r';
    word protection = (rights[0] == 'r') | (rights[1] == 'w') << 1 | (rights[2] == 'x') << 2;
    struct run *run = &STATE->runs[STATE->run_count++];
    run->address = start, run->size = end - start, run->offset = STATE->used;
    run->may_be_mapped = (fits && rights[3] == 'p' && !is_stack) | is_whole << 1 | protection << 2;
    STATE->used += run->size;
    return 0;
}

static long find_runs(long pagemap) {
    for (char *line = STATE->maps; line < STATE->maps + STATE->maps_size;) {
        word start = number(&line, 16), end = number(&line, 16), first = start;
        char *rights = line;
        line += 5;
        for (int field = 0; field < 3; field++) number(&line, 16); // the offset and the device
        int has_file = number(&line, 10) != 0, is_whole = has_file && holds(&STATE->whole, start, end);
        int is_stack = start <= STATE->main_stack && STATE->main_stack < end, is_closed = rights[0] != 'r';
        while (line[-1] != '\n') line++;
        int is_ours = start >> 40 == (word)STATE >> 40, is_reserve = is_closed && (is_whole || end - start > 1 << 28);
        if (is_ours || start >> 56 || is_reserve || (rights[3] == 's' && !is_whole)) continue;
        long error = 0;
        for (word page = start, index = 0; page < end && !error; page += PAGE, index = (index + 1) % 8192) {
            word left = (end - page) / PAGE * 8, size = left < sizeof STATE->scratch ? left : sizeof STATE->scratch;
            if (!index && CALL(PREAD, pagemap, STATE->scratch, size, page / PAGE * 8) != (long)size) return -EIO;
            word entry = STATE->scratch[index];
            int is_own = entry >> 62 && !(entry >> 61 & 1), is_shared = entry >> 63 && !(entry >> 56 & 1);
            // A page that was only ever read is Linux's one page of zeros.
            if (is_own && is_shared && !has_file && !is_closed && is_zero((word *)page)) is_own = 0;
            if (!(is_own || is_whole) || page - first == LONGEST_RUN) {
                error = add_run(first, page, rights, has_file, is_whole, is_stack);
                first = is_own || is_whole ? page : page + PAGE;
            }
        }
        if (error || (error = add_run(first, end, rights, has_file, is_whole, is_stack))) return error;
    }
    return STATE->used + 3 * STATE->maps_size + 160 * STATE->run_count > STATE->room ? -ENOSPC : 0;
}

// Through /proc/self/mem, which gives an error where a plain copy would crash. Our own pages then give way to the copy.
static long copy_runs(long memory) {
    for (struct run *run = STATE->runs; run < STATE->runs + STATE->run_count; run++) {
        word is_whole = run->may_be_mapped & 2, protection = run->may_be_mapped >> 2;
        long size = CALL(PREAD, memory, STATE->output + run->offset, run->size, run->address);
        if (size != (long)run->size && !is_whole && protection) return -EIO;
        if ((run->may_be_mapped &= 1) && (is_whole || run->size >= SHORTEST_REMAPPED))
            CALL(MMAP, run->address, run->size, protection, 0x4012, STATE->file, run->offset);
    }
    return 0;
}

static long copy_memory(long maps, long pagemap, long memory) {
    long size;
    STATE->maps_size = STATE->run_count = 0;
    while ((size = CALL(READ, maps, STATE->maps + STATE->maps_size, sizeof STATE->maps - STATE->maps_size)) > 0)
        STATE->maps_size += size;
    if (size < 0 || STATE->maps_size == sizeof STATE->maps) return size < 0 ? size : -E2BIG;
    return (size = find_runs(pagemap)) ? size : copy_runs(memory);
}

HIDDEN long save(void) {
    word all = -1, parking[4] = {(word)park, 0x14000004, (word)return_from_signal, all}, ignoring[4] = {1};
    CALL(SIGPROCMASK, 2, &all, &STATE->mask, 8);
    CALL(SIGALTSTACK, 0, STATE->alternate_stack);
    for (int signal = 1; signal < 65; signal++) CALL(SIGACTION, signal, 0, STATE->actions[signal], 8);
    STATE->thread_count = 1, STATE->released = 0;
    describe(&STATE->threads[0]);
    CALL(SIGACTION, PARK, parking, 0, 8);

    long tasks = CALL(OPEN, "/proc/self/task", 0), maps = CALL(OPEN, "/proc/self/maps", 0);
    long pagemap = CALL(OPEN, "/proc/self/pagemap", 0), memory = CALL(OPEN, "/proc/self/mem", 0);
    long error = (tasks | maps | pagemap | memory) < 0 ? -EIO : park_others(tasks);
    if (!error) error = copy_memory(maps, pagemap, memory);
    CALL(CLOSE, tasks), CALL(CLOSE, maps), CALL(CLOSE, pagemap), CALL(CLOSE, memory);

    CALL(SIGACTION, PARK, ignoring, 0, 8); // which drops one that has not arrived
    CALL(SIGACTION, PARK, STATE->actions[PARK], 0, 8);
    __atomic_store_n(&STATE->released, 1, __ATOMIC_SEQ_CST);
    CALL(FUTEX, &STATE->released, 129, MOST_THREADS);
    for (word pause[2] = {0, 50000}; __atomic_load_n(&STATE->parked, __ATOMIC_SEQ_CST);) CALL(NANOSLEEP, pause);
    CALL(SIGPROCMASK, 2, &STATE->mask, 0, 8);
    return error;
}

// There is no way back, so an error ends the process, with 100 and its number.
static long need(long result) {
    if (result < 0 && result > -4096) CALL(EXIT_GROUP, 100 - result);
    return result;
}

HIDDEN long restore(void) {
    word all = -1;
    CALL(SIGPROCMASK, 2, &all, 0, 8);
    for (word *each = STATE->calls[0]; each < STATE->calls[STATE->call_count]; each += 6)
        need(CALL(each[0], each[1], each[2], each[3], each[4], each[5]));
    for (struct region *each = STATE->regions; each < STATE->regions + STATE->region_count; each++) {
        word file = STATE->sources[each->source].file, offset = STATE->sources[each->source].start + each->offset;
        if (each->flags == (word)-1) need(CALL(MPROTECT, each->address, each->size, each->protection));
        else if (each->flags) need(CALL(MMAP, each->address, each->size, each->protection, each->flags, file, offset));
        else if (need(CALL(PREAD, file, each->address, each->size, offset)) != (long)each->size) need(-EIO);
    }
    for (word i = 1; STATE->sources[i].file; i++) CALL(CLOSE, STATE->sources[i].file);

    for (int signal = 1; signal < 65; signal++) CALL(SIGACTION, signal, STATE->actions[signal], 0, 8);
    CALL(SIGALTSTACK, STATE->alternate_stack, 0);
    struct thread *thread = STATE->threads;
    need(CALL(ARCH_PRCTL, 0x1002, thread->tls));
    *(int *)(thread->tls + STATE->tid_offset) = CALL(SET_TID_ADDRESS, thread->tls + STATE->tid_offset);
    adopt(thread);
    while (++thread < STATE->threads + STATE->thread_count)
        need(start_thread(thread->stack, thread->tls + STATE->tid_offset, thread->tls, thread));
    CALL(SIGPROCMASK, 2, &STATE->mask, 0, 8);
    return 1;
}
