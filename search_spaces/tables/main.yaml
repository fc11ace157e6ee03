# PRE's Table 2. Each method has its own published schedule.

extends: common.yaml
parameters:
  method: [coop, cocoop, prograd, pre]

published: # Base, New and H
  method=zeroshot:
    average: [68.81, 74.43, 71.42]
    caltech101: [96.84, 94.00, 95.40]
    oxford_pets: [91.17, 97.26, 94.12]
    stanford_cars: [63.37, 74.89, 68.85]
    oxford_flowers: [72.08, 77.80, 74.83]
    food101: [90.10, 91.22, 90.66]
    fgvc_aircraft: [27.19, 36.29, 31.09]
    dtd: [53.24, 59.90, 56.37]
    eurosat: [56.48, 64.05, 60.03]
  method=coop:
    average: [83.32, 66.92, 73.34]
    caltech101: [98.11, 93.02, 95.50]
    oxford_pets: [94.24, 96.66, 95.43]
    stanford_cars: [76.20, 67.14, 71.38]
    oxford_flowers: [97.63, 66.55, 79.15]
    food101: [89.44, 86.50, 87.95]
    fgvc_aircraft: [39.24, 23.49, 29.39]
    dtd: [80.17, 47.54, 59.69]
    eurosat: [91.54, 54.44, 68.28]
  method=cocoop:
    average: [80.89, 70.99, 74.47]
    caltech101: [97.96, 93.81, 95.84]
    oxford_pets: [95.20, 97.69, 96.43]
    stanford_cars: [70.49, 73.59, 72.01]
    oxford_flowers: [94.87, 71.75, 81.71]
    food101: [90.70, 91.29, 90.99]
    fgvc_aircraft: [33.41, 23.71, 27.74]
    dtd: [77.01, 56.00, 64.85]
    eurosat: [87.49, 60.04, 71.21]
  method=prograd:
    average: [82.96, 70.30, 75.58]
    caltech101: [98.02, 93.89, 95.91]
    oxford_pets: [95.07, 97.63, 96.33]
    stanford_cars: [76.68, 68.63, 72.43]
    oxford_flowers: [95.54, 71.87, 82.03]
    food101: [90.37, 89.59, 89.98]
    fgvc_aircraft: [40.54, 27.57, 32.82]
    dtd: [77.35, 52.35, 62.44]
    eurosat: [90.11, 60.89, 72.67]
  method=pre:
    average: [82.02, 71.90, 76.22]
    caltech101: [98.00, 93.50, 95.70]
    oxford_pets: [95.27, 97.61, 96.43]
    stanford_cars: [75.83, 69.90, 72.74]
    oxford_flowers: [96.04, 70.80, 81.64]
    food101: [90.96, 91.46, 91.21]
    fgvc_aircraft: [35.63, 32.43, 34.53]
    dtd: [77.84, 53.93, 63.70]
    eurosat: [86.23, 64.47, 73.78]
