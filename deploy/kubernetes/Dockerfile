# The server's image. From the top of a checkout: docker build --file deploy/kubernetes/Dockerfile --tag NAME .
# With the sandboxes' own Python version, the guest's code reaches them already compiled.
ARG BASE=python:3.11-slim
FROM $BASE
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir '/source[server,kubernetes]' && rm -r /source
RUN echo 'stockade:x:10001:10001::/var/lib/stockade:/bin/sh' >>/etc/passwd && echo 'stockade:x:10001:' >>/etc/group \
    && install -d -o 10001 -g 10001 /var/lib/stockade
# The keys, the audit log and saved sandboxes. Put a volume on /var/lib/stockade to keep them.
ENV STOCKADE_HOME=/var/lib/stockade/home
USER 10001:10001
EXPOSE 8900
CMD ["python", "-m", "stockade", "serve", "--host=0.0.0.0"]
