# The server's image. From the top of a checkout: docker build --file deploy/kubernetes/Dockerfile --tag NAME .
# With the sandboxes' own Python version, the guest's code reaches them already compiled.
FROM python:3.11-slim
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir '/source[server,kubernetes]' && rm -r /source
USER 10001:10001
CMD ["python", "-m", "stockade", "serve", "--host=0.0.0.0"]
