/* A client of `hazehawk serve`: it pushes frames through shared memory and receives their records.
 * Linux only. Use a client from one thread at a time.
 *
 * Functions return 0, or a negative errno: -ETIMEDOUT leaves the client usable; -EINVAL is a wrong
 * argument; after any other, close the client. With -EPROTO, hh_error says what the daemon said. */
#ifndef HAZEHAWK_H
#define HAZEHAWK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct hh_client hh_client;
enum hh_layout { HH_BGR, HH_NV12, HH_I420 };
enum hh_matrix { HH_BT601, HH_BT709, HH_BT2020 };

typedef struct {
    uint64_t id;
    int64_t capture_ns; /* on CLOCK_MONOTONIC; 0 means now */
    uint32_t width, height;
    enum hh_layout layout;
    enum hh_matrix matrix;
    int full_range;
    uint32_t offsets[3], pitches[3]; /* of each plane within the slot, in bytes */
} hh_frame;

/* Sets *client even on failure, unless memory is short, so that hh_error works. Always close it. */
int hh_connect(hh_client **client, const char *path, const char *camera, int timeout_ms);

/* A slot of at least `size` bytes, yours until hh_push. Waits if the daemon holds them all. */
int hh_acquire(hh_client *client, size_t size, uint8_t **pixels, int timeout_ms);

/* Lends the acquired slot to the daemon. */
int hh_push(hh_client *client, const hh_frame *frame);

/* The newest record not yet received: JSON, valid until the next call with this client.
 * A frame that a newer one overtook has none. */
int hh_receive(hh_client *client, uint64_t *frame_id, const char **json, int timeout_ms);

const char *hh_error(const hh_client *client);
void hh_close(hh_client *client);

#ifdef __cplusplus
}
#endif
#endif
