/* Pushes raw NV12 frames from standard input, and prints each one's record:
 *   ffmpeg -i flight.mp4 -s 1280x720 -pix_fmt nv12 -f rawvideo - |
 *       hazehawk_push /run/hazehawk/frames front 1280 720 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hazehawk.h"

enum { TIMEOUT_MS = 5000 };

int main(int argc, char **argv) {
    uint32_t width = argc == 5 ? (uint32_t)atoi(argv[3]) : 0;
    uint32_t height = argc == 5 ? (uint32_t)atoi(argv[4]) : 0;
    if (!width || !height || width % 2 || height % 2) {
        fprintf(stderr, "usage: %s SOCKET CAMERA WIDTH HEIGHT < frames.nv12 (even sides)\n", argv[0]);
        return 2;
    }
    hh_frame frame = {
        .width = width, .height = height, .layout = HH_NV12, .matrix = HH_BT601,
        .offsets = {0, width * height}, .pitches = {width, width},
    };
    size_t size = (size_t)width * height * 3 / 2;
    hh_client *client;
    uint8_t *pixels;
    uint64_t answered;
    const char *record;
    int status = hh_connect(&client, argv[1], argv[2], TIMEOUT_MS);
    for (; !status; frame.id++) {
        if ((status = hh_acquire(client, size, &pixels, TIMEOUT_MS))) break;
        if (fread(pixels, size, 1, stdin) != 1) break;
        if ((status = hh_push(client, &frame))) break;
        if (!(status = hh_receive(client, &answered, &record, TIMEOUT_MS))) fputs(record, stdout);
    }
    if (status) fprintf(stderr, "%s\n", *hh_error(client) ? hh_error(client) : strerror(-status));
    hh_close(client);
    return status != 0;
}
