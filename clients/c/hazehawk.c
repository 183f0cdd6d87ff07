#define _GNU_SOURCE
#include "hazehawk.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { VERSION = 1, SLOTS = 3, MAX_REQUEST = 256, MAX_REPLY = 16 << 20 };
enum { HELLO = 1, WELCOME, SLOT, FRAME, DONE, ERROR };

struct header { char magic[4]; uint16_t version, kind; uint32_t length; };
struct done { uint64_t id; uint32_t slot; uint8_t dropped, unused[3]; };
struct frame {
    uint64_t id;
    int64_t capture_ns;
    uint32_t slot, width, height;
    uint8_t layout, matrix, full_range, unused;
    uint32_t offsets[3], pitches[3];
};
_Static_assert(sizeof(struct header) == 12 && sizeof(struct frame) == 56, "the wire's layout");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the wire is little-endian");

struct hh_client {
    int socket, acquired, unread;
    struct { uint8_t *pixels; size_t size; int lent; } slots[SLOTS];
    /* A message may come in pieces, across time-outs. */
    struct header header;
    size_t header_read, body_read;
    char *body, *newest; /* newest: the body of the last DONE that held a record */
    char error[256];
};

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int fill(int socket, void *buffer, size_t *filled, size_t size, int64_t deadline_ms) {
    while (*filled < size) {
        ssize_t count = recv(socket, (char *)buffer + *filled, size - *filled, MSG_DONTWAIT);
        if (count > 0) {
            *filled += (size_t)count;
            continue;
        }
        if (count == 0) return -ECONNRESET;
        if (errno != EAGAIN && errno != EINTR) return -errno;
        int64_t left_ms = deadline_ms - now_ms();
        if (left_ms <= 0) return -ETIMEDOUT;
        poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, (int)left_ms);
    }
    return 0;
}

static int read_message(hh_client *c, int64_t deadline_ms) {
    int status = fill(c->socket, &c->header, &c->header_read, sizeof c->header, deadline_ms);
    if (status) return status;
    size_t length = c->header.length;
    if (memcmp(c->header.magic, "HZHK", 4) || c->header.version != VERSION || length > MAX_REPLY) {
        snprintf(c->error, sizeof c->error, "this is not a frame socket of version %d", VERSION);
        return -EPROTO;
    }
    if (!c->body && !(c->body = calloc(length + 1, 1))) return -ENOMEM;
    if ((status = fill(c->socket, c->body, &c->body_read, length, deadline_ms))) return status;

    char *spent = c->body;
    if (c->header.kind == ERROR) {
        snprintf(c->error, sizeof c->error, "%s", c->body);
        status = -EPROTO;
    } else if (c->header.kind == DONE && length >= sizeof(struct done)) {
        const struct done *done = (const struct done *)c->body;
        if (done->slot < SLOTS) c->slots[done->slot].lent = 0;
        if (!done->dropped) {
            spent = c->newest;
            c->newest = c->body;
            c->unread = 1;
        }
    }
    free(spent);
    c->body = NULL;
    c->header_read = c->body_read = 0;
    return status;
}

/* It cannot block: no more than two small messages per slot are ever unanswered. */
static int send_message(hh_client *c, int kind, const void *body, size_t length, int descriptor) {
    struct header header = {{'H', 'Z', 'H', 'K'}, VERSION, (uint16_t)kind, (uint32_t)length};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    union { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof(int))]; } control;
    if (descriptor >= 0) {
        memset(&control, 0, sizeof control);
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    if (sendmsg(c->socket, &message, MSG_NOSIGNAL) >= 0) return 0;
    int failure = -errno, status;
    while (!(status = read_message(c, 0))) continue; /* to the daemon's reason for hanging up */
    return status == -EPROTO ? status : failure;
}

int hh_connect(hh_client **client, const char *path, const char *camera, int timeout_ms) {
    hh_client *c = *client = calloc(1, sizeof *c);
    if (!c) return -ENOMEM;
    c->acquired = -1;
    if ((c->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) < 0)
        return -errno;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path || strlen(camera) > MAX_REQUEST) return -EINVAL;
    strcpy(address.sun_path, path);
    if (connect(c->socket, (struct sockaddr *)&address, sizeof address)) return -errno;
    int status = send_message(c, HELLO, camera, strlen(camera), -1);
    return status ? status : read_message(c, now_ms() + timeout_ms);
}

static int share(hh_client *c, uint32_t slot, size_t size) {
    int memory = memfd_create("hazehawk", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memory < 0) return -errno;
    void *pixels = MAP_FAILED;
    if (!ftruncate(memory, (off_t)size) && !fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW))
        pixels = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    int status = pixels == MAP_FAILED ? -errno : send_message(c, SLOT, &slot, sizeof slot, memory);
    close(memory);
    if (pixels != MAP_FAILED) {
        if (c->slots[slot].pixels) munmap(c->slots[slot].pixels, c->slots[slot].size);
        c->slots[slot].pixels = pixels;
        c->slots[slot].size = size;
    }
    return status;
}

int hh_acquire(hh_client *c, size_t size, uint8_t **pixels, int timeout_ms) {
    if (!size) return -EINVAL;
    int64_t deadline_ms = now_ms() + timeout_ms;
    int status = 0;
    while (!status) {
        for (uint32_t slot = 0; slot < SLOTS; slot++) {
            if (c->slots[slot].lent) continue;
            if (c->slots[slot].size < size && (status = share(c, slot, size))) return status;
            c->acquired = (int)slot;
            *pixels = c->slots[slot].pixels;
            return 0;
        }
        status = read_message(c, deadline_ms);
    }
    return status;
}

int hh_push(hh_client *c, const hh_frame *given) {
    if (c->acquired < 0) return -EINVAL;
    struct frame frame = {
        given->id, given->capture_ns, (uint32_t)c->acquired, given->width, given->height,
        (uint8_t)given->layout, (uint8_t)given->matrix, given->full_range != 0, 0, {0}, {0},
    };
    memcpy(frame.offsets, given->offsets, sizeof frame.offsets);
    memcpy(frame.pitches, given->pitches, sizeof frame.pitches);
    c->slots[c->acquired].lent = 1;
    c->acquired = -1;
    return send_message(c, FRAME, &frame, sizeof frame, -1);
}

int hh_receive(hh_client *c, uint64_t *frame_id, const char **json, int timeout_ms) {
    int64_t deadline_ms = now_ms() + timeout_ms;
    int status;
    while (!(status = read_message(c, c->unread ? 0 : deadline_ms))) continue;
    if (!c->unread || status == -EPROTO) return status;
    c->unread = 0;
    *frame_id = ((const struct done *)c->newest)->id;
    *json = c->newest + sizeof(struct done);
    return 0;
}

const char *hh_error(const hh_client *c) { return c ? c->error : ""; }

void hh_close(hh_client *c) {
    if (!c) return;
    for (int slot = 0; slot < SLOTS; slot++)
        if (c->slots[slot].pixels) munmap(c->slots[slot].pixels, c->slots[slot].size);
    if (c->socket >= 0) close(c->socket);
    free(c->body);
    free(c->newest);
    free(c);
}
