# The server and the workers. EXTRAS adds compilers and devices: any of cuda-compile, cuda and tpu, or
# cuda12 for an old driver. NVIDIA's libraries come as wheels, and its container toolkit brings the driver.
FROM python:3.11-slim AS build
ARG EXTRAS=""
ENV PATH=/opt/tapwise/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY pyproject.toml constraints.txt ./
# Every dependency and the DICOM readers, but not PyTorch, which only export needs and is several gigabytes.
RUN python -m venv /opt/tapwise && python -c "import sys, tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [r for name in sys.argv[1].split(',') if name for r in project['optional-dependencies'][name]]; \
print(*(r for r in project['dependencies'] + extras if not r.startswith('torch')), sep='\n')" \
"medical,$EXTRAS" > requirements.txt && pip install --constraint constraints.txt --requirement requirements.txt
COPY . .
RUN pip install --no-deps .

FROM python:3.11-slim
COPY --from=build /opt/tapwise /opt/tapwise
RUN useradd --uid 10001 --user-group --create-home tapwise \
    && install -d -o tapwise -g tapwise -m 700 /var/lib/tapwise /var/lib/tapwise/data /var/lib/tapwise/shared
ENV PATH=/opt/tapwise/bin:$PATH TAPWISE_DATA_DIR=/var/lib/tapwise/data PYTHONUNBUFFERED=1
# `utility` brings nvidia-smi, by which Tapwise finds the cards and their memory.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /var/lib/tapwise
EXPOSE 8000
CMD ["tapwise", "serve"]
